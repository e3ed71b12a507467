/* Starts a Cortex-M55, and talks to the test by semihosting, over QEMU's standard streams. */
#include <stdint.h>
#include <string.h>

#include "host.h"

enum { SYS_OPEN = 1, SYS_WRITE = 5, SYS_READ = 6, SYS_EXIT_EXTENDED = 0x20, APPLICATION_EXIT = 0x20026 };

extern uint8_t bss_start[], bss_end[], stack_limit[], stack_top[];
int main(void);
void start(void);
static uint32_t from_host, to_host;

static uint32_t semihost(uint32_t operation, uint32_t a, uint32_t b, uint32_t c)
{
    const uint32_t arguments[] = {a, b, c};
    register uint32_t r0 __asm__("r0") = operation;
    register const uint32_t *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static void stop(uint32_t status)
{
    semihost(SYS_EXIT_EXTENDED, APPLICATION_EXIT, status, 0);
}

static void fault(void)
{
    stop(99);
}

static void transfer(uint32_t operation, uint32_t handle, uintptr_t address, size_t size)
{
    while (size) {
        const uint32_t left = semihost(operation, handle, address, size);
        if (left >= size) {
            stop(0); /* The test has closed the stream. */
        }
        address += size - left;
        size = left;
    }
}

void host_read(void *data, size_t size)
{
    transfer(SYS_READ, from_host, (uintptr_t)data, size);
}

void host_write(const void *data, size_t size)
{
    transfer(SYS_WRITE, to_host, (uintptr_t)data, size);
}

void start(void)
{
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* CPACR: turns on floats and vectors. */
    __asm__ volatile("dsb\n isb\n msr msplim, %0" : : "r"(stack_limit));
    memset(bss_start, 0, (size_t)(bss_end - bss_start));
    from_host = semihost(SYS_OPEN, (uintptr_t) ":tt", 0, 3);
    to_host = semihost(SYS_OPEN, (uintptr_t) ":tt", 4, 3);
    stop((uint32_t)main());
}

__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*handlers[3])(void);
} vectors = {stack_top, {start, fault, fault}};
