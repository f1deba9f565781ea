//! Writing to the user.

use std::io::Write;

use whyoom_trace::text;

/// An error is one line that names the cause and the next step.
pub type Result<T> = std::result::Result<T, String>;

/// A closed pipe, as after `| head`, is no error.
pub fn print(text: &str) {
    let mut stdout = std::io::stdout();
    let _ = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
}

pub fn print_to_stderr(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}

pub fn say(message: &str) {
    print_to_stderr(&format!("whyoom: {}\n", text::printable(message)));
}
