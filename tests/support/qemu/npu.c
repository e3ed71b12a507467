/* In place of an NPU: sends the test a call's memory, and takes back what the NPU may write. */
#include "host.h"

extern int (*on_invoke)(const void *, int, uint64_t *, const size_t *, int);

static void send(uint32_t word)
{
    host_write(&word, sizeof word);
}

static void send_block(uintptr_t address, size_t size)
{
    send(address);
    send(size);
    host_write((const void *)address, size);
}

static int ask_host(const void *commands, int command_bytes, uint64_t *bases, const size_t *sizes, int regions)
{
    int32_t status;
    send(NPU_CALL);
    send((uint32_t)regions);
    send_block((uintptr_t)commands, (size_t)command_bytes);
    for (int i = 0; i < regions; i++) {
        send_block((uintptr_t)bases[i], sizes[i]);
    }
    for (int i = 1; i < regions; i++) {
        host_read((void *)(uintptr_t)bases[i], sizes[i]);
    }
    host_read(&status, sizeof status);
    return (int)status;
}

void connect_npu(void)
{
    on_invoke = ask_host;
}
