//! The real machine behind the `Kernel` trait.

pub mod ethtool;
#[cfg(debug_assertions)]
mod faults;
mod features;
pub mod names;
pub mod sandbox;
pub mod settings;
mod spelling;
pub mod syslog;

use std::collections::BTreeMap;

use crate::apply::Kernel;
use crate::error::{During, Error, Result};
use crate::firewall;
use crate::model::{LinkFacts, Ruleset, Setting, State, Table};
use crate::netlink::{Link, Socket};
use crate::plan::{Scope, Step};

pub struct System {
    pub socket: Socket,
    /// As of the last observation or change.
    pub links: Vec<Link>,
    /// What was read of each table since it was last changed.
    tables: BTreeMap<Table, Result<Ruleset>>,
    spellings: spelling::Spellings,
}

impl System {
    pub fn open() -> Result<Self> {
        let socket = Socket::open().during(|| "open a netlink socket".into())?;
        let mut system = Self { socket, links: Vec::new(), tables: BTreeMap::new(), spellings: Default::default() };
        system.list_links()?;
        Ok(system)
    }

    fn list_links(&mut self) -> Result<()> {
        self.links = self.socket.links().during(|| "list the interfaces".into())?;
        Ok(())
    }

    pub fn link(&self, name: &str) -> Result<&Link> {
        self.links.iter().find(|link| link.name == name).ok_or_else(|| {
            let known = self.links.iter().filter(|link| !link.is_our_ifb()).map(|link| link.name.as_str());
            Error::new(format!("there is no interface `{name}`")).fix(crate::diagnostic::suggest(name, known))
        })
    }

    pub fn link_facts(&self) -> BTreeMap<String, LinkFacts> {
        self.links.iter().map(|link| (link.name.clone(), link.facts)).collect()
    }

    /// Why the last observation holds nothing of `table`, if it failed.
    pub fn unreadable(&self, table: Table) -> Option<&Error> {
        self.tables.get(&table)?.as_ref().err()
    }

    /// The devices alone, which takes no privilege.
    pub fn observe_devices(&mut self, scope: &Scope) -> Result<State> {
        self.list_links()?;
        let mut devices = self
            .socket
            .devices(&self.links, |name| scope.interfaces.contains(name))
            .during(|| "read the qdiscs".into())?;
        for link in self.links.iter().filter(|link| scope.interfaces.contains(&link.name)) {
            let values = Setting::ALL.into_iter().filter_map(|setting| Some((setting, settings::read(link, setting)?)));
            devices.entry(link.name.clone()).or_default().settings = values.collect();
        }
        Ok(State { devices, firewall: BTreeMap::new() })
    }
}

impl Kernel for System {
    fn observe(&mut self, scope: &Scope) -> Result<State> {
        let stale: Vec<Table> = Table::ALL.into_iter().filter(|table| !self.tables.contains_key(table)).collect();
        // Most of the time goes to waiting for programs, so they run side by side.
        let mut state = std::thread::scope(|threads| {
            let readers: Vec<_> =
                stale.into_iter().map(|table| (table, threads.spawn(move || firewall::read(table)))).collect();
            let devices = self.observe_devices(scope);
            for (table, reader) in readers {
                self.tables.insert(
                    table,
                    reader.join().unwrap_or_else(|_| Err(Error::new(format!("cannot read {}", table.name())))),
                );
            }
            devices
        })?;
        let read = self.tables.iter().filter_map(|(table, ruleset)| Some((*table, ruleset.as_ref().ok()?)));
        state.firewall =
            read.filter(|(_, ruleset)| !ruleset.is_empty()).map(|(table, ruleset)| (table, ruleset.clone())).collect();
        Ok(state)
    }

    fn blind_spots(&self) -> Vec<(Table, Error)> {
        Table::ALL.into_iter().filter_map(|table| Some((table, self.unreadable(table)?.clone()))).collect()
    }

    fn run(&mut self, step: &Step) -> Result<()> {
        #[cfg(debug_assertions)]
        return faults::around(|| self.perform(step));
        #[cfg(not(debug_assertions))]
        self.perform(step)
    }
}

impl System {
    fn perform(&mut self, step: &Step) -> Result<()> {
        let index = |device: &str| self.link(device).map(|link| link.index);
        let reply = match step {
            Step::Firewall { table, change } => {
                self.tables.remove(table);
                return firewall::change(*table, &self.spellings.as_compiled(change));
            }
            Step::Set { device, setting, value } => {
                return settings::write(&self.link(device)?.clone(), *setting, *value, &mut self.socket);
            }
            Step::AddIfb { device } => match self.socket.add_ifb(device) {
                Ok(()) => return self.list_links(),
                Err(failure) if failure.errno == libc::EOPNOTSUPP => {
                    return Err(Error::new("this kernel has no ifb device").fix("install or load the `ifb` module"));
                }
                failed => failed,
            },
            Step::RaiseIfb { device } => index(device).map(|index| self.socket.raise_ifb(index))?,
            Step::DeleteIfb { device } => index(device).map(|index| self.socket.delete_link(index))?,
            Step::Tc { device, change } => index(device).map(|index| self.socket.change(index, change, &self.links))?,
        };
        reply.map_err(|failure| Error::new(format!("the kernel refused: {failure}")))
    }
}
