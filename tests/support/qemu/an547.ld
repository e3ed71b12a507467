/* Arm's AN547, which is Corstone-300. There is no heap, so a call of malloc would not link. */
MEMORY
{
    ITCM (rx) : ORIGIN = 0x00000000, LENGTH = 512K
    DTCM (rw) : ORIGIN = 0x20000000, LENGTH = 512K
    SRAM (rw) : ORIGIN = 0x21000000, LENGTH = 4M
    DDR (r) : ORIGIN = 0x60000000, LENGTH = 256M
}
ENTRY(start)
SECTIONS
{
    .text : { KEEP(*(.vectors)) *(.text*) *(.ARM.exidx*) } > ITCM
    .rodata : { *(.rodata*) } > DDR
    .data : { *(.data*) } > DTCM
    .stack (NOLOAD) : ALIGN(8) { stack_limit = .; . += 8K; stack_top = .; } > DTCM
    .bss (NOLOAD) : { bss_start = .; *(.bss*) *(COMMON) bss_end = .; } > SRAM
}
