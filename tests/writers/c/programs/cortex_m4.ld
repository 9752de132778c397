/* QEMU's mps2-an386. The self-test keeps every output on the stack. */
MEMORY {
    flash (rx) : ORIGIN = 0x00000000, LENGTH = 1M
    ram (rw) : ORIGIN = 0x20000000, LENGTH = 256K
}
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > flash
    .stack (NOLOAD) : { . += 48K; stack_top = .; } > ram
    .data : { *(.data*) *(.bss*) } > ram
    /DISCARD/ : { *(.ARM.exidx*) }
}
