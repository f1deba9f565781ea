//! What `whyoom solve` is asked: a command and a card, from the command line or from a trace.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use whyoom_model::run::Run;
use whyoom_projection::gpus;
use whyoom_trace::{Bytes, Device, MAGIC, Route};

use crate::{
    arguments::{Card, Solve},
    edits, files,
    host::Host,
    launch::VirtualGpu,
    recorded_command,
    terminal::{Result, confirm, say},
};

pub struct Task {
    /// As they would follow `whyoom run`.
    pub words: Vec<String>,
    pub gpu: VirtualGpu,
    /// The recorded run had `backend:cudaMallocAsync`, which its command need not show.
    pub uses_pool: bool,
}

impl Task {
    pub fn new(host: &dyn Host, options: &Solve) -> Result<Self> {
        VirtualGpu::check_machine(host)?;
        let (program, card) = (&options.rehearsal.program, &options.rehearsal.card);
        if is_trace(Path::new(&program[0])) {
            return match &program[..] {
                [file] => from_trace(host, options, Path::new(file)),
                _ => Err("a trace takes no arguments; write the options before it".into()),
            };
        }
        let text =
            |word: &OsString| word.to_str().map(String::from).ok_or("the command is not UTF-8");
        let words = program.iter().map(text).collect::<std::result::Result<_, _>>()?;
        Ok(Task {
            words,
            uses_pool: false,
            gpu: VirtualGpu { count: options.rehearsal.gpus, ..card.virtual_gpu(host)? },
        })
    }

    /// Where the program's own arguments start, after any launcher's.
    pub fn first_argument(&self) -> usize {
        let is_program =
            |&at: &usize| self.words[at].ends_with(".py") || (at > 0 && self.words[at - 1] == "-m");
        (0..self.words.len()).find(is_program).unwrap_or(0) + 1
    }
}

fn is_trace(path: &Path) -> bool {
    let has_ending = path
        .extension()
        .is_some_and(|it| ["whyoom", "md", "html", "pickle"].iter().any(|end| it == *end));
    has_ending
        || (path.is_file() && files::read(path, MAGIC.len()).is_ok_and(|it| it.starts_with(MAGIC)))
}

fn from_trace(host: &dyn Host, options: &Solve, file: &Path) -> Result<Task> {
    let run = files::only_run(file)?;
    let by_hand =
        |why: &str| files::about(file, format!("{why}; write `whyoom solve --gpu NAME COMMAND`"));
    if !whyoom_report::recorded::is_known(&run) {
        return Err(by_hand("this does not hold the program's command"));
    }
    if whyoom_report::recorded::is_one_of_several_ranks(&run.digest) {
        return Err(by_hand("this is one rank of a job, and does not hold its launcher's command"));
    }
    let script =
        script(host, &run)?.ok_or_else(|| by_hand("its script is not under this folder"))?;
    let gpu = gpu(host, options, &run)?.ok_or_else(|| by_hand("this run had no NVIDIA GPU"))?;
    let words = recorded_command::show(&run, &script)?;
    if !run.digest.applied.is_empty() {
        say("its `--with` is left out, and the search starts afresh.");
    }
    // A trace can name any installed command, so `--yes` does not cover one.
    if !options.yes || files::relative(&script).is_absolute() {
        let sandbox =
            if options.rehearsal.isolation.no_sandbox { "with no sandbox" } else { "in a sandbox" };
        confirm(&format!(
            "rehearse it a few times on a virtual {} of {}, {sandbox}?",
            gpu.model.name,
            Bytes(gpu.capacity())
        ))?;
    }
    let uses_pool = run.digest.devices.iter().any(|it| it.route == Route::StreamOrderedPool);
    Ok(Task { words, gpu, uses_pool })
}

/// The recorded script under the working folder, or the command of that name beside this Python.
fn script(host: &dyn Host, run: &Run) -> Result<Option<PathBuf>> {
    let recorded = Path::new(&*run.digest.environment.script);
    let installed = host.python()?.with_file_name(recorded.file_name().unwrap_or_default());
    let is_installed =
        run.digest.program.has_no_own_code && installed == recorded && installed.is_file();
    Ok(edits::propose(host, run, &[], false)?.script.or(is_installed.then_some(installed)))
}

/// The card that the options name, or else the recorded one.
fn gpu(host: &dyn Host, options: &Solve, run: &Run) -> Result<Option<VirtualGpu>> {
    let given = &options.rehearsal.card;
    let recorded: Vec<_> =
        run.digest.devices.iter().filter(|it| matches!(it.device, Device::Cuda(_))).collect();
    let count = options.rehearsal.gpus.max(recorded.len() as u32);
    let card = match recorded.first() {
        _ if given.gpu.is_some() || given.capacity.is_some() => given.clone(),
        Some(device) => Card {
            gpu: gpus::recorded_as(&device.gpu, device.capacity).map(|it| it.name.into()),
            capacity: device.capacity.map(Bytes),
            // Other programs' memory is as likely to be there next time.
            context: given.context.or(device.outside.map(|it| Bytes(it.outside()))),
        },
        None => return Ok(None),
    };
    Ok(Some(VirtualGpu { count, ..card.virtual_gpu(host)? }))
}
