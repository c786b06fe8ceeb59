//! The names of a policy's sets.

use super::{Family, symbols};

/// Begins the kernel's name for a set that others fill. It has no interface in it, so it outlives a reconnect.
pub const PREFIX: &str = "qosctl-";
/// An ipset's name has 31 bytes.
pub const LONGEST_NAME: usize = 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetId(u32);

impl SetId {
    /// `None` for text that is no set's name.
    pub fn named(name: &str) -> Option<Self> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.chars().all(is_plain);
        (is_name && name.len() <= LONGEST_NAME).then(|| symbols::intern(name))?.map(Self)
    }

    pub fn name(self) -> String {
        symbols::spelling(self.0)
    }

    pub fn in_kernel(self, family: Family) -> String {
        format!("{PREFIX}{}-{}", self.name(), family.pick(4, 6))
    }

    pub fn from_kernel(name: &str) -> Option<(Self, Family)> {
        let (name, version) = name.strip_prefix(PREFIX)?.rsplit_once('-')?;
        Some((Self::named(name)?, Family::BOTH.into_iter().find(|family| family.pick("4", "6") == version)?))
    }
}
