//! An empty library that depends on the virtual GPU, and so lends it another name.
#![no_std]

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
