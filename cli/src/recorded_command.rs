//! The command that a trace records. The trace may be a stranger's, so it is shown before it is run.

use std::path::Path;

use whyoom_model::run::Run;

use crate::{
    files,
    terminal::{Result, say},
};

/// The function of Python's that is on every stack under `python -m`.
const RUNS_MODULE: &str = "_run_module_as_main";

/// Prints the command, and returns its words after `python`. `script` is the recorded one, here.
pub fn show(run: &Run, script: &Path) -> Result<Vec<String>> {
    let script = files::relative(script);
    let program =
        match run.trace().tables.texts.iter().any(|it| it == RUNS_MODULE) && script.is_relative() {
            true => {
                let module = script.with_extension("").to_string_lossy().replace(['/', '\\'], ".");
                vec!["-m".into(), module.trim_end_matches(".__main__").into()]
            }
            false => vec![Path::new(".").join(script).to_string_lossy().into_owned()],
        };
    let arguments = run.digest.environment.arguments.iter().map(|it| it.to_string());
    let words: Vec<String> = program.into_iter().chain(arguments).collect();
    say(&format!("the trace's command is: python {}", quoted(&words)?));
    Ok(words)
}

/// As a shell takes them. `name=value` needs no quotes after a command's first word.
pub fn quoted(words: &[String]) -> Result<String> {
    let is_plain = |word: &str| {
        !word.is_empty()
            && word.chars().all(|it| it.is_ascii_alphanumeric() || "=,:+._/-".contains(it))
    };
    let quote = |(index, word): (usize, &String)| match index > 0 && is_plain(word) {
        true => Ok(word.clone()),
        // Windows's shells know only double quotes, and no name there has one.
        false if cfg!(windows) => {
            Ok(match word.chars().all(|it| it.is_alphanumeric() || "._-\\:".contains(it)) {
                true => word.clone(),
                false => format!("\"{word}\""),
            })
        }
        false => shlex::try_quote(word).map(Into::into).map_err(|error| error.to_string()),
    };
    Ok(words.iter().enumerate().map(quote).collect::<Result<Vec<_>>>()?.join(" "))
}
