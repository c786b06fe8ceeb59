//! Keeps signals from stopping a change half way.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGXFSZ};

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| {
    let (interrupted, unheeded) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicBool::new(false)));
    // A lost terminal is no wish to undo the change, so it runs to its end.
    let flags = [SIGINT, SIGTERM, SIGQUIT]
        .map(|signal| (signal, &interrupted))
        .into_iter()
        .chain([SIGHUP, SIGTSTP, SIGXFSZ].map(|signal| (signal, &unheeded)));
    for (signal, flag) in flags {
        let _ = signal_hook::flag::register(signal, flag.clone());
    }
    interrupted
});

/// From now on, signals are noted and end nothing.
pub fn hold() {
    LazyLock::force(&INTERRUPTED);
}

pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}
