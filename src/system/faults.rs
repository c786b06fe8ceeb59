//! Fault injection for tests; release builds leave it out.
//!
//! `QOSCTL_FAULT=KIND:N` acts on the process's Nth step, counting from 1:
//! `fail` refuses it, `half` runs it and reports failure, `skip` reports success without running
//! it, `stuck` refuses it and all later ones, and `kill`, `term`, `int` and `hup` raise that
//! signal after it.

use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::signal::{Signal, raise};

use crate::error::{Error, ErrorKind, Result};

static STEPS: AtomicUsize = AtomicUsize::new(0);

pub fn around(step: impl FnOnce() -> Result<()>) -> Result<()> {
    let fault = std::env::var("QOSCTL_FAULT").unwrap_or_default();
    let Some((kind, at)) = fault.split_once(':').and_then(|(kind, at)| Some((kind, at.parse().ok()?))) else {
        return step();
    };
    let number = STEPS.fetch_add(1, Ordering::Relaxed) + 1;
    let injected = Err(Error::new(ErrorKind::Kernel, "injected fault"));
    match kind {
        "stuck" if number >= at => injected,
        _ if number != at => step(),
        "fail" => injected,
        "half" => step().and(injected),
        "skip" => Ok(()),
        signal => {
            let result = step();
            let _ = format!("SIG{}", signal.to_uppercase()).parse::<Signal>().and_then(raise);
            result
        }
    }
}
