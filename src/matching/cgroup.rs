//! The path of a cgroup.

use std::path::Path;

use super::{sets, symbols};
use crate::units::UnitError;

const LONGEST_PATH: usize = 500;
const SET_SUFFIX: &str = "-cgroup";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cgroup(u32);

impl Cgroup {
    /// Also as /proc/PID/cgroup shows it, or with the usual mount point.
    pub fn parse(text: &str) -> Result<Self, UnitError> {
        let path = text.trim().trim_start_matches("0::").trim_start_matches("/sys/fs/cgroup/").trim_matches('/');
        let is_plain = |c: char| c.is_ascii_graphic() && !"\"'*!${}".contains(c);
        let is_path = path.split('/').all(|part| !["", ".", ".."].contains(&part) && part.chars().all(is_plain));
        // systemd puts every service and scope in a slice, but for its own scope.
        let is_unit = path.ends_with(".service") || (path.ends_with(".scope") && path != "init.scope");
        let cause = match symbols::intern(path).filter(|_| is_path && path.len() <= LONGEST_PATH) {
            Some(_) if is_unit && !path.contains('/') => "is a unit's name, and not its cgroup's path",
            Some(hash) => return Ok(Self(hash)),
            None => "is not the path of one cgroup",
        };
        let fix = "write it like `system.slice/backup.service`; `systemctl show -P ControlGroup UNIT` prints it";
        Err(UnitError::new(format!("`{}` {cause}", text.escape_debug()), fix))
    }

    pub fn path(self) -> String {
        symbols::spelling(self.0)
    }

    pub fn is_within(self, other: Self) -> bool {
        Path::new(&self.path()).starts_with(other.path())
    }

    /// The name of the kernel's set of its connections.
    pub fn set(self) -> String {
        format!("{}{:08x}{SET_SUFFIX}", sets::PREFIX, self.0)
    }

    pub fn of_set(name: &str) -> Option<Self> {
        u32::from_str_radix(name.strip_prefix(sets::PREFIX)?.strip_suffix(SET_SUFFIX)?, 16).ok().map(Self)
    }
}
