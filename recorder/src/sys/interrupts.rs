//! Notes a Ctrl-C on its way to Python's own handler, which then runs as it would have.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

static HAS_SEEN_ONE: AtomicBool = AtomicBool::new(false);

pub fn has_seen_one() -> bool {
    HAS_SEEN_ONE.load(SeqCst)
}

#[cfg(not(unix))]
pub fn watch() {}

#[cfg(unix)]
pub fn watch() {
    type Handler = extern "C" fn(libc::c_int);
    static PYTHON_HANDLER: std::sync::OnceLock<Handler> = std::sync::OnceLock::new();
    extern "C" fn handle(signal: libc::c_int) {
        HAS_SEEN_ONE.store(true, SeqCst);
        PYTHON_HANDLER.get().into_iter().for_each(|handler| handler(signal));
    }
    // SAFETY: all zeros is a valid `sigaction`. Without `SA_SIGINFO`, an action other than those two
    // is a `Handler`. Only the function changes, and not the flags or the mask.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGINT, std::ptr::null(), &mut action);
        let is_plain = ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
            && action.sa_flags & libc::SA_SIGINFO == 0;
        if is_plain
            && PYTHON_HANDLER
                .set(std::mem::transmute::<usize, Handler>(action.sa_sigaction))
                .is_ok()
        {
            action.sa_sigaction = handle as *const () as libc::sighandler_t;
            libc::sigaction(libc::SIGINT, &action, std::ptr::null_mut());
        }
    }
}
