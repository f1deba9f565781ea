//! The screen of `whyoom watch`. It has a thread of its own, so that it answers keys while a long
//! trace is being read.

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender, TryRecvError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::panels::{self, Panel};
use crate::terminal::Result;

const WAIT_FOR_KEY: Duration = Duration::from_millis(50);

/// Dropping it gives the terminal back as it was.
pub struct Screen {
    panels: Option<Sender<Panel>>,
    thread: Option<JoinHandle<()>>,
}

impl Screen {
    pub fn open() -> Result<Self> {
        let unusable =
            |error| format!("the terminal cannot be used ({error}); pipe the output through `cat`");
        let (signal, (panels, updates)) = (Arc::<AtomicUsize>::default(), mpsc::channel());
        for number in [SIGINT, SIGTERM] {
            signal_hook::flag::register_usize(number, signal.clone(), number as usize)
                .map_err(unusable)?;
        }
        let mut terminal = ratatui::try_init().map_err(unusable)?;
        let thread = thread::spawn(move || {
            let status = run(&mut terminal, &updates, &signal).unwrap_or(Some(1));
            drop(terminal);
            ratatui::restore();
            // The main thread may be deep in a trace, and has nothing to save.
            if let Some(status) = status {
                std::process::exit(status);
            }
        });
        Ok(Screen { panels: Some(panels), thread: Some(thread) })
    }

    /// Adds a trace's panel, or replaces it.
    pub fn show(&self, panel: Panel) {
        if let Some(panels) = &self.panels {
            _ = panels.send(panel);
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.panels = None;
        self.thread.take().map(JoinHandle::join);
    }
}

/// Returns the status to exit with, or `None` once there will be no more updates.
fn run(
    terminal: &mut DefaultTerminal,
    updates: &Receiver<Panel>,
    signal: &AtomicUsize,
) -> io::Result<Option<i32>> {
    let mut all: Vec<Panel> = Vec::new();
    // Until the user chooses a trace, the one that most needs attention is shown.
    let (mut chosen, mut is_drawn) = (None::<PathBuf>, false);
    while signal.load(Relaxed) == 0 {
        match updates.try_recv() {
            Ok(panel) => {
                all.retain(|known| known.path != panel.path);
                all.push(panel);
                all.sort_by(|a, b| (a.rank, &a.path).cmp(&(b.rank, &b.path)));
                is_drawn = false;
                continue;
            }
            Err(TryRecvError::Disconnected) => return Ok(None),
            Err(TryRecvError::Empty) => {}
        }
        let shown = all.iter().position(|panel| Some(&panel.path) == chosen.as_ref());
        let shown = shown.unwrap_or_else(|| panels::most_urgent(&all));
        if !std::mem::replace(&mut is_drawn, true) {
            terminal.draw(|frame| panels::draw(frame, &all, shown))?;
        }
        if !event::poll(WAIT_FOR_KEY)? {
            continue;
        }
        is_drawn = false;
        let Event::Key(key) = event::read()? else { continue };
        let path = |index| all.get(index).or(all.last()).map(|panel: &Panel| panel.path.clone());
        match key.code {
            _ if key.is_release() => {}
            KeyCode::Char('q') | KeyCode::Esc => return Ok(Some(0)),
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                return Ok(Some(128 + SIGINT));
            }
            KeyCode::Down | KeyCode::Char('j') => chosen = path(shown + 1),
            KeyCode::Up | KeyCode::Char('k') => chosen = path(shown.saturating_sub(1)),
            _ => {}
        }
    }
    Ok(Some(128 + signal.load(Relaxed) as i32))
}
