//! All that a recording knows, under one lock.
//!
//! The state's lock is the innermost one. Code that holds it never waits for the GIL or for
//! torch, and never makes or drops a Python object, since that could free a tensor.

use std::{
    cell::RefCell,
    io::Write,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use whyoom_trace::{Capability, Environment, Journal};

use super::{
    nodes::Nodes,
    operands::Broadcasts,
    reads::Reads,
    repeats::Repeats,
    routes::{Owners, Routes},
    schedule::Schedule,
    sites::Sites,
    step_limit::StepLimit,
};

pub struct State {
    pub journal: Journal,
    /// Without the native hooks, events come from PyTorch's own history, later and in batches.
    pub has_hooks: bool,
    pub routes: Routes,
    pub owners: Owners,
    pub sites: Sites,
    pub schedule: Schedule,
    pub reads: Reads,
    pub nodes: Nodes,
    pub repeats: Repeats,
    pub broadcasts: Broadcasts,
    pub collection: Collection,
    pub step_limit: StepLimit,
    pub unwritten: Unwritten,
}

/// The host's memory that a rehearsal saves by not writing weights. Readings count it as used.
#[derive(Default)]
pub struct Unwritten {
    now: u64,
    most: u64,
}

impl Unwritten {
    pub fn set(&mut self, bytes: u64) {
        (self.now, self.most) = (bytes, self.most.max(bytes));
    }

    /// The most since the last call. A model may pass through the host between two readings.
    pub fn take_most(&mut self) -> u64 {
        std::mem::replace(&mut self.most, self.now)
    }
}

#[derive(Default)]
pub enum Collection {
    #[default]
    Idle,
    /// The garbage collector is running on this generation. That is recorded only if it frees a
    /// block.
    Running(u8),
    Freeing,
}

static STATE: Mutex<Option<State>> = Mutex::new(None);
static RECORDING: AtomicBool = AtomicBool::new(false);
/// Hooks cannot be removed. Unless this is set, they only pass calls on.
static LISTENING: AtomicBool = AtomicBool::new(false);

fn lock() -> MutexGuard<'static, Option<State>> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
pub fn is_recording() -> bool {
    RECORDING.load(Relaxed)
}

#[inline]
pub fn is_listening() -> bool {
    LISTENING.load(Relaxed) && is_recording()
}

pub fn stop_listening() {
    LISTENING.store(false, Relaxed);
}

/// [`with_state`], for what the hooks report.
#[inline]
pub fn on_event<T>(work: impl FnOnce(&mut State) -> T) -> Option<T> {
    is_listening().then(|| with_state(work)).flatten()
}

/// Runs `work` if a recording is going on. A panic in it ends the recording, and nothing else.
#[inline]
pub fn with_state<T>(work: impl FnOnce(&mut State) -> T) -> Option<T> {
    if !is_recording() {
        return None;
    }
    catch_unwind(AssertUnwindSafe(|| lock().as_mut().map(work))).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        fail(&format!("it hit a bug of its own ({text})"));
        None
    })
}

/// Ends the recording, and says why, once.
pub fn fail(reason: &str) {
    if RECORDING.swap(false, Relaxed) {
        let _ = writeln!(
            std::io::stderr(),
            "whyoom: recording stopped, because {reason}. The program goes on."
        );
    }
}

pub fn begin(environment: &Environment, step_limit: StepLimit) {
    static PROCESS_SET_UP: Once = Once::new();
    PROCESS_SET_UP.call_once(|| {
        crate::sys::process::around_fork(before_fork, in_parent, in_child);
        // `fail` reports a panic of the recorder's in one line.
        let default = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !is_recording() {
                default(panic);
            }
        }));
    });
    let (journal, sites, schedule, nodes, broadcasts, collection) = Default::default();
    let (has_hooks, reads) =
        (environment.has(Capability::Autograd), Reads::new(environment.has(Capability::Reads)));
    *lock() = Some(State {
        journal,
        has_hooks,
        routes: Routes::default(),
        owners: Owners::default(),
        sites,
        schedule,
        reads,
        nodes,
        repeats: Repeats::default(),
        broadcasts,
        collection,
        step_limit,
        unwritten: Unwritten::default(),
    });
    LISTENING.store(has_hooks, Relaxed);
    RECORDING.store(true, Relaxed);
}

pub fn end() -> Option<State> {
    RECORDING.store(false, Relaxed);
    lock().take()
}

thread_local! {
    /// Held across `fork()`, so that the child does not inherit the lock from a vanished thread.
    static HELD: RefCell<Option<MutexGuard<'static, Option<State>>>> = const { RefCell::new(None) };
}

extern "C" fn before_fork() {
    HELD.set(Some(lock()));
}

extern "C" fn in_parent() {
    HELD.take();
}

/// A forked child, such as a DataLoader worker, records nothing and leaves the file alone.
extern "C" fn in_child() {
    RECORDING.store(false, Relaxed);
    std::mem::forget(HELD.take().and_then(|mut state| state.take()));
}
