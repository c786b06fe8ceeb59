//! A page that is redrawn in place, on a terminal that is left as it was found.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP, SIGWINCH};

use crate::error::{During, ErrorKind, Result};

/// The alternate screen, no cursor and no line wrap; and the reverse.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";
const HOME: &str = "\x1b[H";
const ERASE_LINE: &str = "\x1b[2K";
const ERASE_BELOW: &str = "\x1b[J";
/// Columns and lines, for a terminal that does not tell.
pub const USUAL_SIZE: (usize, usize) = (80, 24);
const POLL: Duration = Duration::from_millis(50);

/// The columns and lines of standard output, if it is a terminal that tells.
pub fn size() -> Option<(usize, usize)> {
    terminal_size::terminal_size_of(io::stdout()).map(|(width, height)| (width.0.into(), height.0.into()))
}

pub enum Wakeup {
    Timeout,
    Redraw,
    Quit,
}

/// Where it cannot draw in place, as into a pipe, one page follows another.
pub struct Screen {
    pub is_in_place: bool,
    quit: Arc<AtomicBool>,
    suspend: Arc<AtomicBool>,
    resize: Arc<AtomicBool>,
}

fn flag_for(signals: &[i32]) -> Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    for signal in signals {
        signal_hook::flag::register(*signal, flag.clone()).during(ErrorKind::Io, || "catch signals".into())?;
    }
    Ok(flag)
}

/// Not through `output`, which strips escape sequences under `NO_COLOR`, nor through the standard
/// line buffer, which would tear a page in two.
fn send(text: &str) -> io::Result<()> {
    File::from(io::stdout().as_fd().try_clone_to_owned()?).write_all(text.as_bytes())
}

impl Screen {
    pub fn open(in_place: bool) -> Result<Self> {
        let is_capable = io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        let is_in_place = in_place && is_capable;
        // With no terminal to restore, signals keep their usual effect.
        let catch = |signals| flag_for(if is_in_place { signals } else { &[] });
        let screen = Self {
            is_in_place,
            quit: catch(&[SIGINT, SIGTERM, SIGHUP, SIGQUIT])?,
            suspend: catch(&[SIGTSTP])?,
            resize: catch(&[SIGWINCH])?,
        };
        screen.control(ENTER);
        Ok(screen)
    }

    fn control(&self, sequence: &str) {
        if self.is_in_place {
            let _ = send(sequence);
        }
    }

    pub fn draw(&self, lines: &[String]) -> io::Result<()> {
        let has_colour = anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never;
        let shown =
            |line: &String| if has_colour { line.clone() } else { anstream::adapter::strip_str(line).to_string() };
        let lines: Vec<String> = lines.iter().map(shown).collect();
        if !self.is_in_place {
            return send(&(lines.join("\n") + "\n"));
        }
        // Each line is erased just before it is written, and so is all below the last: erasing
        // after a full line would take its last character.
        let Some((last, others)) = lines.split_last() else { return Ok(()) };
        let others: String = others.iter().map(|line| format!("{ERASE_LINE}{line}\r\n")).collect();
        send(&format!("{HOME}{others}{ERASE_BELOW}{last}"))
    }

    pub fn wait_until(&self, deadline: Instant) -> Wakeup {
        loop {
            if self.quit.load(Ordering::Relaxed) {
                return Wakeup::Quit;
            }
            if self.suspend.swap(false, Ordering::Relaxed) {
                self.control(LEAVE);
                let _ = signal_hook::low_level::raise(SIGSTOP);
                self.control(ENTER);
                return Wakeup::Redraw;
            }
            if self.resize.swap(false, Ordering::Relaxed) {
                return Wakeup::Redraw;
            }
            match deadline.checked_duration_since(Instant::now()) {
                Some(left) => std::thread::sleep(left.min(POLL)),
                None => return Wakeup::Timeout,
            }
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.control(LEAVE);
    }
}
