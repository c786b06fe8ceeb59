//! A throw-away user, network and mount namespace, with stand-ins for real interfaces.

use std::path::PathBuf;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};

use super::System;
use crate::compile::Needs;
use crate::error::{During, Error, ErrorKind, Result};
use crate::journal::run_directory;
use crate::model::State;
use crate::netlink::Link;

const REMEDY: &str = "allow them with `sysctl user.max_user_namespaces=1000`, and where the kernel has these, \
    `kernel.apparmor_restrict_unprivileged_userns=0` or `kernel.unprivileged_userns_clone=1`; \
    start a container with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined`";

/// Proof that this process has left the caller's network for good.
pub struct Sandbox {
    pub state_dir: PathBuf,
    system: System,
}

impl Sandbox {
    /// The kernel refuses this to a process with threads, so none can stay behind.
    pub fn enter() -> Result<Self> {
        isolate().map_err(|cause| {
            Error::new(
                ErrorKind::Privilege,
                format!("--sandbox needs user namespaces, which are not allowed here: {cause}"),
            )
            .fix(REMEDY)
        })?;
        Ok(Self { state_dir: run_directory().join("qosctl-state"), system: System::open()? })
    }

    pub fn stand_in(&mut self, name: &str, mtu: u32, queues: u32) -> Result<Link> {
        if self.system.link(name).is_err() {
            // No policy can name an interface so, and no ifb of ours has a second hyphen.
            let peer = format!("qos-peer-{}", self.system.links.len());
            let made = self
                .system
                .socket
                .add_stand_in(name, &peer, mtu, queues)
                .during(ErrorKind::Kernel, || format!("make a stand-in `{name}`"));
            made.map_err(|error| error.fix("load the `veth`, `dummy` or `ifb` module"))?;
            self.system.list_links()?;
        }
        self.system.link(name).cloned()
    }

    pub fn can_steer(&mut self) -> bool {
        self.system.probe(&Needs { steerer: true, ..Needs::default() }, &State::default()).steerer.is_some()
    }
}

fn isolate() -> Result<()> {
    let maps = [
        ("setgroups", "deny".to_string()),
        ("uid_map", format!("0 {} 1", geteuid())),
        ("gid_map", format!("0 {} 1", getegid())),
    ];
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)
        .during(ErrorKind::Kernel, || "create one".into())?;
    for (file, text) in maps {
        std::fs::write(format!("/proc/self/{file}"), text).during(ErrorKind::Kernel, || format!("write its {file}"))?;
    }
    // Mounts never propagate out of a namespace that a new user namespace owns.
    // This one holds the lock, the journal and iptables' own lock.
    mount(Some("qosctl"), run_directory(), Some("tmpfs"), MsFlags::empty(), None::<&str>)
        .during(ErrorKind::Kernel, || format!("mount a private {}", run_directory().display()))
}
