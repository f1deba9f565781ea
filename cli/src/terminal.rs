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

/// Asks a question on the terminal. Anything but a yes is an error.
pub fn confirm(question: &str) -> Result<()> {
    say(&format!("{question} [y/N]"));
    let answer = std::io::stdin().lines().next().and_then(|line| line.ok()).unwrap_or_default();
    let is_yes = ["y", "yes"].contains(&&*answer.trim().to_lowercase());
    if is_yes { Ok(()) } else { Err("nothing was run".into()) }
}

pub fn say(message: &str) {
    print_to_stderr(&format!("whyoom: {}\n", text::printable(message)));
}
