//! The process that a policy with `cgroup` leaves behind. A service gets a new cgroup each time that
//! it starts, and rules know only the one that they were loaded with.

use std::collections::BTreeSet;
use std::time::Duration;

use nix::net::if_::if_nametoindex;

use super::change::{self, Call};
use super::{Exit, Globals, output};
use crate::bindings::Resolver;
use crate::engine::{Intent, Options, Watcher};
use crate::error::Result;
use crate::journal::Deployment;
use crate::matching::Names;

const POLL: Duration = Duration::from_millis(250);
const AFTER_FAILURE: Duration = Duration::from_secs(5);

/// Ends once no interface has such a policy.
pub fn watch(globals: &Globals) -> Result<Exit> {
    output::copy_notes_to_syslog();
    let mut engine = change::engine(globals)?;
    let journal = engine.journal.clone();
    let Some(_claim) = journal.claim(Watcher::Cgroups.name())? else { return Ok(Exit::Done) };
    let (mut numbers, mut deployments, mut bound) = (None, Vec::new(), None);
    loop {
        if numbers.replace(journal.numbers()) != numbers {
            deployments = journal.latest(&mut Vec::new()).deployments;
            deployments.retain(|deployment| deployment.cgroups().next().is_some());
        }
        let devices = deployments.iter().flat_map(Deployment::devices);
        let devices = BTreeSet::from_iter(devices.filter(|name| if_nametoindex(&name[..]).is_ok()).cloned());
        if devices.is_empty() && !journal.has_trial() {
            return Ok(Exit::Done);
        }
        let ids = deployments.iter().flat_map(Deployment::cgroups).map(|path| Resolver::default().cgroup(path));
        if bound.replace(Vec::from_iter(ids)) != bound {
            let mut events = engine
                .reconcile(Intent::Repair { devices, is_back: false }, &Options { on_wait: None, ..change::options() });
            events.retain(|event| !event.is_done_change());
            if Call::default().tell_all(events)? != Exit::Done {
                bound = None;
                std::thread::sleep(AFTER_FAILURE);
            }
        }
        std::thread::sleep(POLL);
    }
}
