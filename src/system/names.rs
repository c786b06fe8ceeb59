//! Service and user names, as this machine resolves them.

use std::cell::OnceCell;

use crate::policy::SystemNames;

#[derive(Default)]
pub struct HostNames {
    services: OnceCell<String>,
}

impl SystemNames for HostNames {
    fn service_port(&self, name: &str) -> Option<u16> {
        let services = self.services.get_or_init(|| std::fs::read_to_string("/etc/services").unwrap_or_default());
        let entries = services.lines().map(|line| line.split('#').next().unwrap_or_default().split_whitespace());
        entries
            .filter(|words| words.clone().any(|word| word == name))
            .find_map(|mut words| words.nth(1)?.split('/').next()?.parse().ok())
    }

    fn user_id(&self, name: &str) -> Option<u32> {
        Some(nix::unistd::User::from_name(name).ok()??.uid.as_raw())
    }
}
