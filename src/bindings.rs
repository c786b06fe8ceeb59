//! What a policy's names meant on the machine that read it.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::matching::Names;

/// A generation stores these, so that it means the same whatever the machine says later.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bindings {
    pub services: BTreeMap<String, u16>,
    pub users: BTreeMap<String, u32>,
}

/// Asks this machine only for the names that are not bound yet, and binds them.
#[derive(Default)]
pub struct Resolver {
    bound: RefCell<Bindings>,
    services: OnceCell<String>,
}

impl Resolver {
    pub fn new(bound: Bindings) -> Self {
        Self { bound: bound.into(), ..Self::default() }
    }

    pub fn finish(self) -> Bindings {
        self.bound.into_inner()
    }
}

fn bind<T: Copy>(bound: &mut BTreeMap<String, T>, name: &str, look_up: impl FnOnce() -> Option<T>) -> Option<T> {
    bound.get(name).copied().or_else(|| look_up().inspect(|value| bound.extend([(name.into(), *value)])))
}

impl Names for Resolver {
    fn service_port(&self, name: &str) -> Option<u16> {
        bind(&mut self.bound.borrow_mut().services, name, || {
            let services = self.services.get_or_init(|| std::fs::read_to_string("/etc/services").unwrap_or_default());
            let entries = services.lines().map(|line| line.split('#').next().unwrap_or_default().split_whitespace());
            entries
                .filter(|words| words.clone().any(|word| word == name))
                .find_map(|mut words| words.nth(1)?.split('/').next()?.parse().ok())
        })
    }

    fn user_id(&self, name: &str) -> Option<u32> {
        bind(&mut self.bound.borrow_mut().users, name, || Some(nix::unistd::User::from_name(name).ok()??.uid.as_raw()))
    }
}
