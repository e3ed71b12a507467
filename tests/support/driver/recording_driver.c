/* A driver that hands each call to the test. */
#include "ethosu_driver.h"

int (*on_invoke)(const void *, int, uint64_t *, const size_t *, int);
int reservations;

struct ethosu_driver *ethosu_reserve_driver(void)
{
    reservations++;
    return (struct ethosu_driver *)&reservations;
}

void ethosu_release_driver(struct ethosu_driver *driver)
{
    --*(int *)driver;
}

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *commands, const int command_bytes,
                     uint64_t *const bases, const size_t *sizes, const int regions, void *user)
{
    (void)user;
    return *(int *)driver == 1 ? on_invoke(commands, command_bytes, bases, sizes, regions) : -1;
}
