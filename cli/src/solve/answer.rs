//! Writes the search's traces, and puts its answer together.

use std::path::{Path, PathBuf};

use whyoom_report::solution::{self, Answer, Patch};
use whyoom_trace::Fact;

use super::search::Search;
use crate::{files, recorded_command::quoted, rehearse::write_job, terminal::Result};

impl Search<'_> {
    /// Also writes the best rehearsal's traces, which get a list of all that was tried.
    pub(super) fn answer(
        &self,
        name: &str,
        output: &Path,
        was_interrupted: bool,
    ) -> Result<Answer<'_>> {
        let best = self.solver.best();
        let (proposal, rehearsed) = (&self.solver.attempts[best].proposal, &self.rehearsed[best]);
        let mut traces = rehearsed.traces.clone();
        for (_, trace) in &mut traces {
            trace.facts.extend(solution::records(&self.solver).into_iter().map(Fact::Attempt));
        }
        let trace = quoted_path(write_job(&traces, output, self.options.output.is_some())?)?;
        let patch = proposal.has_edits().then(|| self.patch(name)).transpose()?;
        let with: Vec<String> = proposal.remedies().map(ToString::to_string).collect();
        let command = self.command(proposal);
        let is_for_python = command[0] == "-m" || command[0].ends_with(".py");
        let start: Vec<String> = match with.is_empty() {
            true => is_for_python.then(|| "python".into()).into_iter().collect(),
            false => ["whyoom", "run"]
                .into_iter()
                .chain(with.iter().flat_map(|it| ["--with", it]))
                .map(Into::into)
                .collect(),
        };
        Ok(Answer {
            solver: &self.solver,
            digest: &rehearsed.run.as_ref().ok_or("no rehearsal ran")?.digest,
            line: quoted(&[start, command.clone()].concat())?,
            with,
            command,
            patch,
            trace,
            was_interrupted,
        })
    }

    /// Writes the first rehearsal's trace, from which `whyoom fix` makes the same edits.
    fn patch(&self, name: &str) -> Result<Patch> {
        let first = self.first().ok_or("no rehearsal ran")?;
        let wanted = format!("{name}.virtual.whyoom");
        let trace = quoted_path(write_job(&first.traces, wanted.as_ref(), false)?)?;
        let diff = self.edited.iter().map(|file| whyoom_trace::text::decode(&file.patch)).collect();
        Ok(Patch { diff, command: format!("whyoom fix {trace} --apply") })
    }
}

/// The first of a job's traces, as a shell takes it.
fn quoted_path(paths: Vec<PathBuf>) -> Result<String> {
    let path = paths.first().ok_or("the rehearsal left no trace")?;
    quoted(&[files::relative(path).to_string_lossy().into_owned()])
}
