//! Keeps what is on record in place as interfaces come and go, and as others delete qdiscs and rules.

mod backoff;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::config;
use crate::engine::{self, Engine, Event, Intent, Machine, Options};
use crate::error::{During, ErrorKind, Result, Warning};
use crate::follow::News;
use crate::journal::Generation;
use crate::model::{LinkFacts, Tree, names};
use crate::monitor;
use crate::netlink::{Notice, Notices};
use crate::system::{self, System};
use backoff::Backoff;

// All in milliseconds.
const LONGEST_WAIT: u64 = 250;
/// For the rest of a script's commands.
const SETTLING: u64 = 100;
/// Between looks for what the kernel does not announce: a changed rate, or anything in legacy iptables.
const UNANNOUNCED: u64 = 60_000;
const UNANNOUNCED_LEGACY: u64 = 5000;
/// A look is followed by so many times its own length, since other software may change its rules all day.
const THRIFT: u64 = 10;
const LONGEST_REST: u64 = 2000;

pub struct Keeper<'a> {
    engine: Engine<System>,
    options: Options<'a>,
    directory: PathBuf,
    notices: Notices,
    noticed: Notice,
    links: BTreeMap<String, SeenLink>,
    /// Interfaces whose file waits for someone else's root to go.
    waiting: BTreeSet<String>,
    /// By a deployment's interfaces.
    troubles: BTreeMap<Vec<String>, Trouble>,
    has_records: bool,
    earliest_look: u64,
    latest_look: u64,
}

#[derive(Clone, PartialEq)]
struct SeenLink {
    index: u32,
    is_up: bool,
    facts: LinkFacts,
}

#[derive(Default)]
struct Trouble {
    backoff: Backoff,
    /// Why it cannot be repaired has been said.
    is_told: bool,
}

impl<'a> Keeper<'a> {
    pub fn new(engine: Engine<System>, options: Options<'a>, directory: &Path) -> Result<Self> {
        system::return_memory();
        Ok(Self {
            notices: Notices::open().during(ErrorKind::Kernel, || "listen to the kernel".into())?,
            noticed: Notice { of_links: true, of_shaping: true },
            directory: directory.into(),
            links: BTreeMap::new(),
            waiting: BTreeSet::new(),
            troubles: BTreeMap::new(),
            has_records: false,
            earliest_look: 0,
            latest_look: 0,
            engine,
            options,
        })
    }

    /// Does what is due, after waiting a moment for news. The first call applies the configuration directory.
    pub fn step(&mut self, tell: &dyn Fn(News)) {
        let is_idle = self.noticed == Notice::default();
        self.notices.wait(Duration::from_millis(if is_idle { LONGEST_WAIT } else { 0 }), &mut self.noticed);
        if self.noticed != Notice::default() {
            std::thread::sleep(Duration::from_millis(SETTLING));
            self.notices.wait(Duration::ZERO, &mut self.noticed);
        }
        let outcome = self.attend(tell);
        outcome.err().into_iter().for_each(|error| tell(News::Events(vec![Event::Refused(error)])));
    }

    fn attend(&mut self, tell: &dyn Fn(News)) -> Result<()> {
        let changed = if std::mem::take(&mut self.noticed.of_links) { self.meet_links(tell)? } else { BTreeSet::new() };
        let (started, journal) = (system::now(), &self.engine.journal);
        // A trial's own timer may have been killed.
        self.noticed.of_shaping |= journal.has_trial() && engine::needs_settling(journal, started);
        if changed.is_empty() && started < if self.noticed.of_shaping { self.earliest_look } else { self.latest_look } {
            return Ok(());
        }
        let has_legacy =
            std::fs::read_to_string("/proc/net/ip_tables_names").is_ok_and(|names| names.contains("mangle"));
        (self.noticed.of_shaping, self.latest_look) =
            (false, started + if has_legacy { UNANNOUNCED_LEGACY } else { UNANNOUNCED });
        let looked = self.look(&changed, tell);
        self.engine.machine.forget();
        system::return_memory();
        self.earliest_look = system::now() + (THRIFT * (system::now() - started)).min(LONGEST_REST);
        looked
    }

    /// Gives new interfaces their policies, and returns those that have come, gone or changed.
    fn meet_links(&mut self, tell: &dyn Fn(News)) -> Result<BTreeSet<String>> {
        self.engine.machine.list_links()?;
        let machine = &self.engine.machine;
        let sight = |(name, facts): (String, _)| {
            let link = machine.link(&name).ok()?;
            Some((name, SeenLink { index: link.index, is_up: link.up, facts }))
        };
        let links = BTreeMap::from_iter(machine.links().into_iter().filter_map(sight));
        let old = std::mem::replace(&mut self.links, links.clone());
        let mut changed = BTreeSet::new();
        for name in BTreeSet::from_iter(old.keys().chain(links.keys())) {
            match (old.get(name), links.get(name)) {
                (then, now) if then == now => continue,
                _ if names::is_ifb(name) => {
                    self.noticed.of_shaping = true;
                    continue;
                }
                // Going down undoes nothing, and a hook may be about to clean up after it.
                (Some(then), Some(now)) if *then == (SeenLink { is_up: true, ..now.clone() }) => continue,
                (then, Some(now)) if then.is_none_or(|then| then.index != now.index) => self.welcome(name, tell),
                _ => {}
            }
            changed.insert(name.clone());
        }
        Ok(changed)
    }

    /// As a hook would, unless someone has decided otherwise since the file was written and the machine started.
    fn welcome(&mut self, name: &str, tell: &dyn Fn(News)) {
        let (files, journal) = (config::look_up(&self.directory, name), self.engine.journal.clone());
        let was_waiting = self.waiting.remove(name);
        let Some(file) = files.policies.first().filter(|_| self.links.contains_key(name)) else { return };
        let booted = SystemTime::now() - Duration::from_millis(system::now());
        // Unlike its modification time, `mv` and `cp -p` do not keep this.
        let written = std::fs::metadata(&file.source.path).map_or(SystemTime::now(), |file| {
            SystemTime::UNIX_EPOCH + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32)
        });
        let latest = journal.latest(&mut Vec::new());
        if files.policies.len() == 1 && latest.holder(name).is_some_and(|own| own.source.says_the_same_as(&file.source))
        {
            return;
        }
        let mut installed =
            journal.history().flatten().filter_map(|generation| Some(generation.holder(name)?.source.clone()));
        let is_unedited =
            installed.find(|own| own.is_same_file(&file.source)).is_some_and(|own| own.says_the_same_as(&file.source));
        if journal.was_chosen_after(name, if is_unedited { booted } else { written.max(booted) }) {
            let path = &file.source.path;
            return tell(News::Note(format!(
                "{name}: keeps what was last done by hand; `qosctl reload` applies {path}"
            )));
        }
        let intent = Intent::Hook { interface: name.into(), is_going: false, files };
        let mut events = self.engine.reconcile(intent, &self.options);
        if let Some(Event::Foreign(roots)) = events.pop_if(|event| matches!(event, Event::Foreign(_))) {
            self.waiting.insert(name.into());
            events.extend(roots.keys().map(|holder| Event::Warning(engine::root_in_the_way(holder))));
            events.retain(|_| !was_waiting);
        }
        tell(News::Events(events));
    }

    /// Drift in the `changed` interfaces is nobody's doing, so it counts towards no pause.
    fn look(&mut self, changed: &BTreeSet<String>, tell: &dyn Fn(News)) -> Result<()> {
        let journal = self.engine.journal.clone();
        if engine::needs_settling(&journal, system::now()) {
            tell(News::Events(self.engine.reconcile(Intent::Settle, &self.options)));
        }
        self.waiting.clone().iter().for_each(|name| self.welcome(name, tell));
        let Generation { number, deployments, .. } = journal.latest(&mut Vec::new());
        if std::mem::replace(&mut self.has_records, number > 0) && number == 0 {
            let warning = Warning::new("the state directory has lost its records, so nothing is repaired");
            tell(News::Warning(warning.fix("run `qosctl reload`, or apply the policies again")));
        }
        self.troubles.retain(|interfaces, _| deployments.iter().any(|own| own.interfaces == *interfaces));
        self.engine.machine.forget();
        let drifts = monitor::drift(&mut self.engine.machine, &deployments, &journal)?;
        for (deployment, drift) in deployments.iter().zip(drifts) {
            let devices = BTreeSet::from_iter(deployment.devices().cloned());
            let (is_back, name) = (!devices.is_disjoint(changed), deployment.interfaces.join(","));
            let is_away = !deployment.interfaces.iter().any(|name| self.links.contains_key(name));
            let trouble = self.troubles.entry(deployment.interfaces.clone()).or_default();
            if is_back {
                *trouble = Trouble::default();
            }
            if drift.differences.is_empty() || (is_away && !is_back) {
                trouble.is_told = false;
                continue;
            }
            // A redirect to a missing ifb drops every packet, so that cannot wait.
            let is_cut_off =
                |tree: &Tree| names::is_ifb(&tree.device) && self.links.get(&tree.device).is_none_or(|ifb| !ifb.is_up);
            if system::now() < trouble.backoff.until && !deployment.trees.iter().any(is_cut_off) {
                self.latest_look = self.latest_look.min(trouble.backoff.until);
                continue;
            }
            let mut events = self.engine.reconcile(Intent::Repair { devices, is_back }, &self.options);
            let was_tried = events.iter().any(|event| matches!(event, Event::Changed(_)));
            if events.extract_if(.., |event| event.is_done_change()).count() > 0 {
                let what = match (is_away, is_back) {
                    (true, _) => "it is gone, and so are its rules".into(),
                    (_, true) => "it is new or has changed, and has its policy again".into(),
                    _ => format!("repaired drift ({})", drift.summary()),
                };
                tell(News::Note(format!("{name}: {what}")));
                trouble.is_told = false;
            }
            if !events.is_empty() && !std::mem::replace(&mut trouble.is_told, true) {
                tell(News::Events(events));
            }
            if let Some(pause) = (was_tried && !is_back).then(|| trouble.backoff.strike(system::now())).flatten() {
                let message =
                    format!("{name}: something keeps undoing its shaping, so qosctl backs off for {} s", pause / 1000);
                let warning = Warning::new(message).fix("stop the other software; `qosctl doctor` may know which");
                tell(News::Warning(warning));
            }
        }
        Ok(())
    }
}
