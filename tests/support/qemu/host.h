#include <stddef.h>
#include <stdint.h>

/* The word that begins each message to the test. */
enum { NPU_CALL, RESULT };

void host_read(void *data, size_t size);
void host_write(const void *data, size_t size);
void connect_npu(void);
