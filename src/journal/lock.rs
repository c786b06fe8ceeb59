//! One qosctl at a time in each network namespace.

use std::fs::{File, OpenOptions};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use super::namespace;
use crate::error::{During, Result};

pub const DIRECTORY: &str = "/run/qosctl";

/// Without it, two runs would each plan from a state that the other is changing.
pub struct Lock(File);

impl Lock {
    /// The lock is not in the state directory, which may be read-only, or differ between runs.
    pub fn take(on_wait: impl FnOnce()) -> Result<Self> {
        let inode = namespace::identity(namespace::OWN).map_or(0, |(_, inode)| inode);
        let in_run = || {
            std::fs::create_dir_all(DIRECTORY)?;
            OpenOptions::new().create(true).append(true).mode(0o600).open(format!("{DIRECTORY}/{inode}.lock"))
        };
        // Any user could hold a lock on the namespace itself, so that is only for where /run is closed.
        let file =
            in_run().or_else(|_: std::io::Error| File::open(namespace::OWN)).during(|| "open the lock".into())?;
        if file.try_lock().is_err() {
            on_wait();
            file.lock().during(|| "take the lock".into())?;
        }
        // An iptables-restore that outlives a killed qosctl holds the lock until it is done.
        fcntl(&file, FcntlArg::F_SETFD(FdFlag::empty())).during(|| "share the lock".into())?;
        Ok(Self(file))
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
