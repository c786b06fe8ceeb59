/* A release aborts on a panic and has no symbols, so nothing reads these tables. */
SECTIONS { /DISCARD/ : { *(.eh_frame) *(.eh_frame_hdr) } } INSERT AFTER .text;
