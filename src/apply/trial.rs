//! `apply --confirm`: a change that reverts by itself.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use super::transaction::{self, Remains};
use super::{Session, signals};
use crate::error::{During, Error, Result};
use crate::journal::{Action, Generation, Journal, Pending, Trial};

/// The hidden command that runs `watch`.
pub const WATCHER: &str = "watch-trial";
const POLL: Duration = Duration::from_millis(100);

fn millis_since_boot() -> u64 {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(0, |time| Duration::from(time).as_millis() as u64)
}

pub fn seconds_left(trial: &Trial) -> u64 {
    trial.deadline.saturating_sub(millis_since_boot()).div_ceil(1000)
}

/// Waits out the trial, and reverts it if it is still there. Asked to end early, it reverts at
/// once, since nobody would be left to. Returns what there is to tell.
pub fn watch(state_dir: &Path) -> Result<Vec<Error>> {
    signals::hold();
    let journal = Journal::at(state_dir);
    while let Some(trial) = journal.trial()? {
        while seconds_left(&trial) > 0 && !signals::interrupted() {
            std::thread::sleep(POLL);
            if !journal.has_trial() {
                return Ok(Vec::new());
            }
        }
        let mut session = Session::open(state_dir, || ())?;
        match session.trial() {
            Some(trial) if signals::interrupted() => {
                session.revert_unconfirmed(trial, "before its timer was stopped");
            }
            // The change took long, and its time started afterwards.
            Some(trial) if seconds_left(&trial) > 0 => continue,
            Some(trial) => session.revert_unconfirmed(trial, "in time"),
            None => {}
        }
        return Ok(session.warnings);
    }
    Ok(Vec::new())
}

impl Session {
    pub fn trial(&mut self) -> Option<Trial> {
        self.journal.trial().unwrap_or_else(|error| {
            self.warnings.push(error);
            let _ = self.journal.end_trial();
            None
        })
    }

    /// The watcher starts before the change, which may be what cuts this process off.
    pub(super) fn start_trial(&mut self, pending: Pending, micros: u64) -> Result<Trial> {
        let Pending { instance, generation, scope, before, .. } = pending;
        // A link that was merely swept may come back during the trial, and the revert must spare it.
        let (scope, before) = scope.without_absent(before);
        let replaced = self.latest.deployments_of(|name| scope.interfaces.contains(name));
        let trial = Trial {
            instance,
            deadline: millis_since_boot() + micros / 1000,
            generation,
            previous: self.latest.previous,
            scope,
            before,
            replaced,
        };
        self.journal.set_trial(&trial)?;

        let mut watcher = Command::new("/proc/self/exe");
        watcher.arg0("qosctl").arg(WATCHER).arg("--state-dir").arg(&self.journal.root).current_dir("/");
        let lock = self.lock.descriptor();
        let detach = move || {
            nix::unistd::close(lock)?;
            Ok(nix::unistd::setsid().map(drop)?)
        };
        // SAFETY: close and setsid are async-signal-safe.
        unsafe { watcher.pre_exec(detach) };
        let spawned = watcher.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        spawned
            .inspect_err(|_| drop(self.journal.end_trial()))
            .during(|| "start the process that would revert the change".into())?;
        Ok(trial)
    }

    /// The time to confirm counts from the end of the change.
    pub(super) fn restart_trial(&mut self, trial: Trial, micros: u64) -> Result<()> {
        self.journal.set_trial(&Trial { deadline: millis_since_boot() + micros / 1000, ..trial })
    }

    pub(super) fn expire_trial(&mut self) {
        let Some(trial) =
            self.trial().filter(|trial| trial.instance != self.journal.instance || seconds_left(trial) == 0)
        else {
            return;
        };
        self.revert_unconfirmed(trial, "in time");
    }

    fn revert_unconfirmed(&mut self, trial: Trial, when: &str) {
        let warning = match self.revert(trial) {
            Ok(()) => Error::new(format!("a change was not confirmed {when}, and has been reverted")),
            Err(_) => Error::new(format!("a change was not confirmed {when}, and could not be reverted in full"))
                .fix("apply a policy again, or run `qosctl clear`"),
        };
        self.warnings.push(warning);
    }

    pub fn revert(&mut self, mut trial: Trial) -> std::result::Result<(), Remains> {
        signals::hold();
        // If this is cut short too, the next command finishes it.
        if seconds_left(&trial) > 0 {
            trial.deadline = 0;
            let _ = self.journal.set_trial(&trial);
        }
        // After a restart the kernel has neither state, and only the records need to go back.
        let restored = match trial.instance == self.journal.instance {
            true => transaction::restore(
                &mut self.system,
                &trial.scope,
                &trial.before,
                trial.before.firewall.keys().copied().collect(),
            ),
            false => Ok(()),
        };
        if trial.generation.is_some() && self.latest.action != Action::Revert {
            let mut deployments = self.latest.deployments_of(|name| !trial.scope.interfaces.contains(name));
            deployments.extend(trial.replaced);
            deployments.sort_by(|a, b| a.interfaces.cmp(&b.interfaces));
            // If other interfaces have changed meanwhile, the next rollback undoes that first.
            let overtaken = trial.generation.filter(|number| *number != self.latest.number);
            let overtaken = overtaken.and_then(|number| self.journal.generation(number).ok());
            let previous = overtaken.map_or(trial.previous, |generation| generation.previous);
            let generation = Generation { previous, ..self.next_generation(Action::Revert, deployments) };
            match self.journal.stage(&generation) {
                Ok(()) => self.record(generation),
                Err(error) => self.warnings.push(error),
            }
        }
        self.warnings.extend(self.journal.end_trial().err());
        restored
    }
}
