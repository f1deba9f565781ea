//! The words for a run that crashed, was killed or stopped, or caught an OOM and went on.

use whyoom_model::digest::{Digest, Host};
use whyoom_trace::Ending;

use crate::words::{self, code, plain};

pub struct Event {
    pub headline: String,
    pub explanation: String,
}

/// Whether the host's memory came within a tenth of its limit.
fn is_nearly_full(host: &Host) -> bool {
    host.peak.limit.is_some_and(|limit| host.peak.used >= limit - limit / 10)
}

/// For a run that crashed or was killed.
pub fn failure(digest: &Digest) -> Option<Event> {
    let end = digest.ending.as_ref().map(|end| (end.ending, &*end.exception));
    let (headline, explanation) = match end {
        _ if !digest.has_failed() => return None,
        None if digest.sandbox.is_some() => (
            "The program was killed, or crashed".into(),
            "The program was killed, or crashed without a Python error, so this trace is incomplete.".into(),
        ),
        None if digest.host.as_ref().is_some_and(is_nearly_full) => (
            "The recording was cut off, with the host's memory nearly full".into(),
            "This trace is incomplete: it was cut off with the host's memory nearly full, so the \
             kernel may have killed the program.".into(),
        ),
        None => (
            "The recording was cut off: the program was killed, crashed, or is still running".into(),
            "This trace is incomplete: the program was killed, crashed, left by `os._exit` or is \
             still running, or part of the file is lost.".into(),
        ),
        Some((Ending::Exception, "SystemExit")) => (
            "The program exited with an error".into(),
            "The program exited with an error status. Its own output should say why.".into(),
        ),
        Some((Ending::Exception, name)) => (
            format!("The program crashed with {}", plain(name)),
            format!("The program crashed with {}, which is not an out-of-memory error. Its \
                traceback says where.", code(name)),
        ),
        Some((Ending::LibraryFailed, _)) => (
            "The program crashed with an error of cuDNN's or cuBLAS's".into(),
            "The program crashed with an error of cuDNN's or cuBLAS's. A full GPU is one of its causes.".into(),
        ),
        // A finding explains each way of running out of memory.
        Some(_) => ("The program ran out of memory".into(), String::new()),
    };
    Some(Event { headline, explanation })
}

/// For a run that caught an out-of-memory error.
pub fn recovery(digest: &Digest) -> Option<Event> {
    let errors = digest.devices.iter().filter_map(|device| device.oom.as_ref());
    let times = match errors.map(|oom| oom.count).sum() {
        0 => return None,
        1 => "once".into(),
        2 => "twice".into(),
        count => format!("{} times", words::number(count)),
    };
    Some(Event {
        headline: format!("The program ran out of memory {times}, and went on"),
        explanation: "It caught the error. Programs that do so usually skip the batch or lower \
            the batch size, so it may not have run with the settings that you gave it."
            .into(),
    })
}

/// For a run that was asked to end.
pub fn by_signal(digest: &Digest) -> Option<String> {
    let signal = match digest.ending.as_ref()?.ending {
        Ending::Interrupted => "Ctrl-C",
        Ending::Terminated => "SIGTERM",
        _ => return None,
    };
    Some(format!("The run was ended with {signal}. The report covers it up to then."))
}
