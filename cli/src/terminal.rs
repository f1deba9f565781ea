//! Writing to the user.

use std::io::{ErrorKind, Write};

use whyoom_trace::text;

/// An error is one line that names the cause and the next step.
pub type Result<T> = std::result::Result<T, String>;

/// A closed pipe, as after `| head`, is no error.
pub fn print(text: &(impl AsRef<[u8]> + ?Sized)) -> Result<()> {
    let mut stdout = std::io::stdout();
    match stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(format!("the output could not be written ({error}); send it elsewhere"))
        }
        _ => Ok(()),
    }
}

pub fn print_to_stderr(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}

pub fn say(message: &str) {
    print_to_stderr(&format!("whyoom: {}\n", text::printable(message)));
}
