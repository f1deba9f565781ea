//! The background threads: one encodes what the hooks have added, the other writes it to disk.
//!
//! They are two so that a slow disk holds up only compressed bytes, which are few.

use std::{
    fs::File,
    io::{self, Write},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use whyoom_trace::{Batch, End, Fact, Occasion, Position, Writer};

use super::{
    devices::Sampler,
    state::{State, fail, is_recording, with_state},
};
use crate::sys::hooks;

const WAKE_EVERY: Duration = Duration::from_millis(20);
/// So that SIGKILL loses less than a second.
const FLUSH_EVERY: Duration = Duration::from_millis(500);
/// Or as soon as this many events wait, at 40 bytes each.
const FLUSH_EVENTS: usize = 1 << 16;
/// A clock tick costs a few bytes, so it has to cover this many events, or a whole flush.
const TICK_EVENTS: u64 = 1000;
/// Compressed bytes that may wait for the disk: hours of a typical run.
const DISK_BACKLOG: usize = 32 << 20;

pub struct Stream {
    stop: Sender<End>,
    threads: [JoinHandle<()>; 2],
    sampler: Arc<Mutex<Sampler>>,
}

/// With the id of the process that started it: its threads do not exist in a forked child.
static CURRENT: Mutex<Option<(u32, Stream)>> = Mutex::new(None);

pub fn current() -> MutexGuard<'static, Option<(u32, Stream)>> {
    let mut stream = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
    std::mem::forget(stream.take_if(|(process, _)| *process != std::process::id()));
    stream
}

pub fn sample_failing_device(ordinal: u8) {
    let sampler = current().as_ref().map(|(_, stream)| stream.sampler.clone());
    if let Some(sampler) = sampler {
        sampler.lock().unwrap_or_else(PoisonError::into_inner).sample(Some(ordinal));
    }
}

impl Stream {
    pub fn start(file: File) -> io::Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let (to_disk, from_encoder) = mpsc::channel();
        let (backlog, sampler): (Arc<AtomicUsize>, Arc<Mutex<Sampler>>) = Default::default();
        let mut encoder = Encoder {
            writer: Writer::zstd()?,
            to_disk,
            backlog: backlog.clone(),
            sampler: sampler.clone(),
            started: Instant::now(),
            ticked_at: 0,
        };
        let threads = [
            spawn("whyoom-encode", move || encoder.run(&stopped))?,
            spawn("whyoom-write", move || write_to_disk(file, &from_encoder, &backlog))?,
        ];
        Ok(Stream { stop, threads, sampler })
    }

    /// Writes what is left.
    pub fn finish(self, ending: End) {
        let _ = self.stop.send(ending);
        for thread in self.threads {
            let _ = thread.join();
        }
    }
}

fn spawn(
    name: &str,
    work: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).spawn(|| {
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => fail(&format!("the trace could not be written: {error}")),
            Err(_) => fail("it hit a bug of its own while writing"),
        }
    })
}

fn write_to_disk(
    mut file: File,
    pieces: &Receiver<Vec<u8>>,
    backlog: &AtomicUsize,
) -> io::Result<()> {
    pieces.iter().try_for_each(|piece| {
        backlog.fetch_sub(piece.len(), Relaxed);
        file.write_all(&piece)
    })
}

struct Encoder {
    writer: Writer,
    to_disk: Sender<Vec<u8>>,
    backlog: Arc<AtomicUsize>,
    sampler: Arc<Mutex<Sampler>>,
    started: Instant,
    ticked_at: Position,
}

impl Encoder {
    fn run(&mut self, stopped: &Receiver<End>) -> io::Result<()> {
        let mut flushed: Option<Instant> = None;
        let ending = loop {
            let is_time = flushed.is_none_or(|at| at.elapsed() >= FLUSH_EVERY);
            if is_time {
                flushed = Some(Instant::now());
                self.sampler().sample(None);
            }
            self.sampler().sample_host(false);
            if let Some(batch) = with_state(|state| self.take_if_due(state, is_time)).flatten() {
                self.writer.write(&batch)?;
                self.send()?;
            }
            if !is_recording() {
                hooks::watch_ops(false);
            }
            match stopped.recv_timeout(WAKE_EVERY) {
                Err(RecvTimeoutError::Timeout) => {}
                message => break message.ok(),
            }
        };
        self.sampler().sample(None);
        self.sampler().sample_host(true);
        // After a failure there is no last batch, and so no ending: the trace counts as cut.
        if let Some(batch) = with_state(|state| self.take_if_due(state, true)).flatten() {
            self.writer.write(&batch)?;
            self.writer.write_facts(ending.map(Fact::End).as_slice())?;
        }
        self.send()
    }

    fn sampler(&self) -> MutexGuard<'_, Sampler> {
        self.sampler.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_if_due(&mut self, state: &mut State, is_time: bool) -> Option<Batch> {
        let journal = &mut state.journal;
        let unticked = journal.position() - self.ticked_at;
        if unticked >= TICK_EVENTS || (is_time && unticked > 0) {
            self.ticked_at = journal.position();
            journal.tick(self.started.elapsed().as_millis() as u64);
        }
        if journal.is_full() {
            fail(
                "the run has more live tensors, distinct shapes or call sites than a trace may hold",
            );
        }
        if is_time && !state.has_hooks {
            state.schedule.request(Occasion::Schedule);
        }
        (is_time || journal.unwritten_events() >= FLUSH_EVENTS).then(|| journal.take_batch())
    }

    fn send(&mut self) -> io::Result<()> {
        let bytes = self.writer.take();
        if self.backlog.fetch_add(bytes.len(), Relaxed) > DISK_BACKLOG {
            return Err(io::Error::other("the disk does not keep up"));
        }
        // If the other thread is gone, it has said why.
        let _ = self.to_disk.send(bytes);
        Ok(())
    }
}
