//! The command line. Users' scripts rely on these names, so they may be added to, but never
//! changed.

use std::{ffi::OsString, path::PathBuf};

use clap::{Args, Parser, Subcommand, ValueEnum};
use whyoom_projection::gpus::{self, Gpu};
use whyoom_remedies::With;
use whyoom_report as report;
use whyoom_trace::{Bytes, Device};

use crate::{choices::Choices, terminal::say};

/// Says why PyTorch's memory is still there: the cause, the line, the variable, and what would fit.
#[derive(Parser)]
#[command(
    name = "whyoom",
    version,
    after_help = "Examples:
  whyoom solve --gpu T4 train.py     find a command with which it fits, with no GPU
  whyoom run train.py --epochs 1     record a script, and print the report
  whyoom rehearse --gpu T4 train.py  the same with no GPU: will it fit?
  whyoom view train.whyoom           see it in the browser
  whyoom share train.whyoom -o post.md

FILE is a trace, a PyTorch snapshot, a profiler trace, a shared page or a forum post.
A FILE of - is standard input.
SIZE is like 12GiB, 12GB, 12g or 1.5G. Every unit is binary."
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a script or any command, and record the memory of each Python under it
    #[command(after_help = "Examples:
  whyoom run train.py --batch-size 32
  whyoom run --with offload posters.py
  whyoom run --steps 20 bash train.sh
  whyoom run -o job.whyoom torchrun --nproc-per-node 2 train.py
  srun whyoom run -o job.whyoom train.py")]
    Run(Run),
    /// Run a script on a virtual GPU, to see whether it fits a real one
    #[command(after_help = "Examples:
  whyoom rehearse --gpu T4 train.py --batch-size 32
  whyoom rehearse --gpu H100 --gpus 8 torchrun --nproc-per-node 8 finetune.py")]
    Rehearse(Rehearse),
    /// Find a way to make a program fit a GPU, and prove it by rehearsals
    #[command(after_help = "Examples:
  whyoom solve --gpu RTX-3070 posters.py --size 1024
  whyoom solve train.whyoom          the command and the card of a recorded run")]
    Solve(Solve),
    /// Find the largest batch size, or other number, that fits. Write {batch} for it in COMMAND
    #[command(after_help = "Example:\n  whyoom fit --gpu RTX-4090 train.py --batch-size {batch}")]
    Fit(Fit),
    /// See whether a model from the Hub fits a GPU, with no script and no download
    #[command(after_help = "Examples:
  whyoom estimate Qwen/Qwen3-8B --gpu T4
  whyoom estimate ./my-model --gpu RTX-4090 --task qlora --batch-size 4 --seq-len 1024")]
    Estimate(Estimate),
    /// List the GPUs that --gpu knows
    Gpus {
        #[command(flatten)]
        output: Output,
    },
    /// Say what is wrong, where, and how to fix it
    #[command(after_help = "Examples:
  whyoom report train.whyoom --capacity 12GiB
  whyoom report job.rank*.whyoom --format json --fail-on problem")]
    Report {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        output: Output,
        /// Judge the run against a GPU with this much memory [default: the recorded GPU's]
        #[arg(long, value_name = "SIZE", value_parser = capacity)]
        capacity: Option<Bytes>,
        /// Exit with status 1 if a finding has this severity, or if the run crashed or was killed
        #[arg(long, value_name = "SEVERITY")]
        fail_on: Option<FailOn>,
    },
    /// Project another batch size, or other changes, and find what fits
    #[command(after_help = "Examples:
  whyoom whatif train.whyoom --batch-size 128 --gpu T4
  whyoom whatif train.whyoom --mixed-precision --checkpoint encoder,decoder")]
    Whatif(WhatIf),
    /// Print a patch that fixes the findings, apply it, or check it by a rerun
    #[command(after_help = "Examples:
  whyoom fix train.whyoom | git apply
  whyoom fix train.whyoom --verify --apply")]
    Fix(Fix),
    /// Open traces in the browser
    View {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Where to write the page [default: a temporary file]
        #[arg(short, value_name = "OUT.html")]
        output: Option<PathBuf>,
        /// Keep the page up to date while the traces are being written
        #[arg(long, conflicts_with = "output")]
        follow: bool,
    },
    /// Follow a running job in the terminal, and print its report when it ends
    #[command(after_help = "Examples:
  whyoom watch train.whyoom
  whyoom watch job.whyoom > memory.log     all its ranks, with a line for each change")]
    Watch {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Judge the run against a GPU with this much memory [default: the recorded GPU's]
        #[arg(long, value_name = "SIZE", value_parser = capacity)]
        capacity: Option<Bytes>,
    },
    /// Say what is alive in a Python that is already running, and was started without whyoom
    #[command(after_help = "Example:\n  whyoom now 4711")]
    Now {
        /// The id of the process, as nvidia-smi or ps shows it
        #[arg(value_name = "PID", value_parser = clap::value_parser!(u32).range(1..1 << 31))]
        process: u32,
        /// The trace to write [default: now.whyoom, overwriting nothing]
        #[arg(short = 'o', long = "output", value_name = "FILE")]
        trace: Option<PathBuf>,
        #[command(flatten)]
        output: Output,
    },
    /// Write a redacted copy to ask for help with: a forum post, a page or a trace
    #[command(after_help = "Examples:
  whyoom share train.whyoom -o post.md
  whyoom share train.whyoom -o train.html --max-size 5MB --no-source")]
    Share(Sharing),
    /// Compare two runs: their peaks, findings and versions, by role and by call site
    #[command(
        after_help = "Example:\n  whyoom diff baseline.whyoom new.whyoom --fail-over 5% --format markdown"
    )]
    Diff {
        /// A trace of the program before a change
        before: PathBuf,
        /// A trace of it after the change
        after: PathBuf,
        /// Exit with status 1 if the peak grew by more than this, or if the second run did not finish
        #[arg(long, value_name = "PERCENT%", value_parser = percent)]
        fail_over: Option<f64>,
        #[command(flatten)]
        output: Output,
    },
    /// Explain a pasted out-of-memory error
    #[command(after_help = "Example:\n  python train.py 2>&1 | whyoom explain")]
    Explain {
        /// The message, a file that has it, or - to read it from standard input
        message: Vec<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Turn a PyTorch snapshot or profiler trace into a whyoom trace
    Convert {
        file: PathBuf,
        #[arg(short, long, value_name = "OUT.whyoom")]
        output: PathBuf,
    },
    /// Write the viewer as a static site
    Site {
        /// The folder to write the site to
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Record a small leaking script, print its report and open its page
    Demo {
        /// Where to write the script, the trace and the page [default: a temporary folder]
        #[arg(short, value_name = "DIR")]
        output: Option<PathBuf>,
    },
    /// Check whether and how recording works here
    Doctor,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Run {
    /// The trace to write [default: named after the script, overwriting nothing]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Judge the run against a GPU with this much memory [default: the recorded GPU's]
    #[arg(long, value_name = "SIZE", value_parser = capacity)]
    pub capacity: Option<Bytes>,
    /// End the program once this many steps are complete
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub steps: Option<u64>,
    #[command(flatten)]
    pub remedies: Remedies,
    /// A script, -m MODULE or a command, then its own arguments
    #[arg(
        required = true,
        trailing_var_arg = true,
        allow_hyphen_values = true,
        value_name = "COMMAND"
    )]
    pub program: Vec<OsString>,
}

#[derive(Args, Clone, Default)]
pub struct Remedies {
    /// Apply a remedy to the unedited program, such as offload or checkpoint. May be repeated
    #[arg(long, value_name = "REMEDY[=VALUE]")]
    pub with: Vec<With>,
}

#[derive(Args, Clone)]
pub struct Card {
    /// The GPU to imitate, such as T4, RTX-4090 or a name that nvidia-smi prints; see `whyoom gpus`
    #[arg(long, value_name = "NAME")]
    pub gpu: Option<String>,
    /// The memory of each GPU [default: that of the real card]
    #[arg(long, value_name = "SIZE", value_parser = capacity)]
    pub capacity: Option<Bytes>,
    /// The memory that CUDA itself takes, outside PyTorch [default: usual for the card]
    #[arg(long, value_name = "SIZE")]
    pub context: Option<Bytes>,
}

#[derive(Args)]
pub struct Estimate {
    /// A model's id on the Hugging Face Hub, or its folder
    pub model: String,
    #[command(flatten)]
    pub card: Card,
    /// What to do with the model [default: image for a pipeline of diffusers, or else generate]
    #[arg(long, value_parser = ["generate", "train", "lora", "qlora", "image"])]
    pub task: Option<String>,
    /// How many sequences or images there are at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..1 << 20))]
    pub batch_size: u64,
    /// The tokens of each sequence, or an image's side in pixels [default: 2048, or the model's own]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(2..1 << 24))]
    pub seq_len: Option<u64>,
    /// Run the Python code that comes with the model. It can read all your files
    #[arg(long)]
    pub trust_remote_code: bool,
    /// The trace to write [default: in a temporary folder]
    #[arg(short = 'o', long = "output", value_name = "FILE")]
    pub trace: Option<PathBuf>,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub isolation: Isolation,
}

#[derive(Args, Clone)]
pub struct Rehearse {
    #[command(flatten)]
    pub card: Card,
    /// How many GPUs the job has
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub gpus: u32,
    /// End the program after N steps, or run all of it [default: leave out what only repeats]
    #[arg(long, value_name = "N|all", value_parser = steps)]
    pub steps: Option<Steps>,
    #[command(flatten)]
    pub remedies: Remedies,
    #[command(flatten)]
    pub isolation: Isolation,
    /// The trace to write [default: named after the script, overwriting nothing]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// A script, -m MODULE or a command, then its own arguments
    #[arg(
        required = true,
        trailing_var_arg = true,
        allow_hyphen_values = true,
        value_name = "COMMAND"
    )]
    pub program: Vec<OsString>,
}

#[derive(Args, Clone)]
pub struct Isolation {
    /// Let the program use the network, for a download or a server
    #[arg(long)]
    pub network: bool,
    /// Run with no sandbox. The program can then change your files and use the network
    #[arg(long)]
    pub no_sandbox: bool,
}

#[derive(Clone, Copy)]
pub enum Steps {
    All,
    Count(u64),
}

#[derive(Args)]
pub struct Fit {
    /// The number to try first
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 32))]
    pub from: Option<u64>,
    /// Try only multiples of N
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..1 << 32))]
    pub multiple_of: u64,
    /// How much of the GPU's memory to leave free, in percent
    #[arg(long, value_name = "PERCENT", default_value_t = 5, value_parser = clap::value_parser!(u64).range(..100))]
    pub margin: u64,
    #[command(flatten)]
    pub rehearsal: Rehearse,
}

#[derive(Args)]
pub struct Solve {
    /// Also try what changes the results: lower precision, LoRA, smaller batches and inputs
    #[arg(long)]
    pub lossy: bool,
    /// How much of the GPU's memory to leave free, in percent
    #[arg(long, value_name = "PERCENT", default_value_t = 5, value_parser = clap::value_parser!(u64).range(..100))]
    pub margin: u64,
    /// Rehearse a trace's command without asking first. Use this only with a trace of your own
    #[arg(long)]
    pub yes: bool,
    #[command(flatten)]
    pub answer: Output,
    #[command(flatten)]
    pub rehearsal: Rehearse,
}

#[derive(Args)]
pub struct Fix {
    /// A trace of the program. Run the command in the program's folder
    pub file: PathBuf,
    /// Write the safe edits to the files
    #[arg(long)]
    pub apply: bool,
    /// Include the edits that may change what the program does
    #[arg(long = "unsafe")]
    pub with_unsafe: bool,
    /// Run the program for a few steps with and without each edit, in a sandbox, and compare
    #[arg(long)]
    pub verify: bool,
    /// Verify on this virtual GPU [default: where the program first ran]
    #[arg(long, value_name = "NAME", value_parser = listed_gpu, requires = "verify")]
    pub gpu: Option<Gpu>,
    /// How many steps each rerun takes [default: enough to reach the findings, from 10 to 100]
    #[arg(long, value_name = "N", requires = "verify", value_parser = clap::value_parser!(u64).range(1..))]
    pub steps: Option<u64>,
    /// Run the recorded command without asking first. Use this only with a trace of your own
    #[arg(long, requires = "verify")]
    pub yes: bool,
    #[command(flatten)]
    pub isolation: Isolation,
}

#[derive(Args)]
pub struct Sharing {
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// The file to write: a post (.md), a page (.html) or a trace (.whyoom)
    #[arg(short, long, value_name = "OUT", required_unless_present = "preview")]
    pub output: Option<PathBuf>,
    /// Print all the text that would be shared
    #[arg(long)]
    pub preview: bool,
    /// The address of a hosted page, for a post to point its readers to
    #[arg(long, value_name = "URL")]
    pub page: Option<String>,
    /// Drop detail from the trace until the file is at most this large
    #[arg(long, value_name = "SIZE")]
    pub max_size: Option<Bytes>,
    /// Leave out source lines
    #[arg(long)]
    pub no_source: bool,
    /// Replace your file, function and variable names, and leave out source lines
    #[arg(long)]
    pub anonymize: bool,
}

#[derive(Args)]
pub struct WhatIf {
    /// One trace, or several of the same program at different batch sizes
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// The batch size to project [default: the recorded one]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 32))]
    pub batch_size: Option<u64>,
    /// The batch size that each trace was recorded with, if whyoom has got it wrong
    #[arg(long, value_name = "N[,N...]", value_delimiter = ',', value_parser = clap::value_parser!(u64).range(1..1 << 32))]
    pub recorded_batch_size: Vec<u64>,
    /// The GPU's memory [default: the recorded GPU's]
    #[arg(long, value_name = "SIZE", value_parser = capacity)]
    pub capacity: Option<Bytes>,
    /// The GPU to project for, such as T4 or RTX-4090; see `whyoom gpus`
    #[arg(long, value_name = "NAME")]
    pub gpu: Option<String>,
    /// The recorded device to project, such as cuda:1 [default: the one that matters most]
    #[arg(long)]
    pub device: Option<Device>,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub choices: Choices,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum FailOn {
    Problem,
}

#[derive(Args)]
pub struct Output {
    /// How to print the answer
    #[arg(long, default_value = "text")]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Text,
    Markdown,
    Json,
}

impl From<Format> for report::Format {
    fn from(format: Format) -> Self {
        match format {
            Format::Text => report::Format::Text,
            Format::Markdown => report::Format::Markdown,
            Format::Json => report::Format::Json,
        }
    }
}

impl Output {
    pub fn format(&self) -> report::Format {
        self.format.into()
    }
}

/// Parses the size of a GPU's memory, and catches a forgotten unit.
pub fn capacity(text: &str) -> Result<Bytes, String> {
    match text.parse()? {
        Bytes(bare @ ..1024) => Err(format!("that is {bare} bytes; add a unit, as in 12GiB")),
        // A bare number below 1 MiB was probably meant as megabytes. It still counts as bytes,
        // because scripts may rely on that.
        size @ Bytes(bare @ ..0x10_0000) if text.trim().parse::<f64>().is_ok() => {
            say(&format!("a capacity of {text} is {size}. For megabytes, write {bare}MiB."));
            Ok(size)
        }
        size => Ok(size),
    }
}

fn percent(text: &str) -> Result<f64, String> {
    let number = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    number
        .filter(|it| it.is_finite() && *it >= 0.0)
        .ok_or("write a percentage, such as 5% or 0.5%".into())
}

fn listed_gpu(name: &str) -> Result<Gpu, String> {
    let gpu =
        gpus::named(name).ok_or("write one like T4 or RTX-4090, which `whyoom gpus` lists")?;
    if !gpu.name.eq_ignore_ascii_case(name) {
        say(&format!("taking {name} for the {}, with {}.", gpu.name, Bytes(gpu.capacity)));
    }
    Ok(gpu)
}

/// The card that `--gpu` names. With `--capacity`, it may be one that whyoom does not know.
pub fn gpu(name: Option<&str>, capacity: Option<Bytes>) -> Result<Gpu, String> {
    let name = name.unwrap_or("GPU");
    listed_gpu(name).or_else(|advice| {
        let capacity = capacity.ok_or(format!(
            "no GPU is known as {name}; {advice}, or add its memory, as in --capacity 4GiB"
        ))?;
        say("taking the card to be of the RTX 30 series' generation. To choose another, name one of its cards beside --capacity.");
        Ok(Gpu::unlisted(name.to_owned().leak(), capacity.0))
    })
}

fn steps(text: &str) -> Result<Steps, String> {
    match text.parse() {
        Ok(count @ 1..) => Ok(Steps::Count(count)),
        _ if text == "all" => Ok(Steps::All),
        _ => Err("write a number from 1, or all".into()),
    }
}
