//! The names of a policy's sets.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::Family;

/// Begins the kernel's name for a set that others fill. It has no interface in it, so it outlives a reconnect.
pub const PREFIX: &str = "qosctl-";
/// An ipset's name has 31 bytes.
pub const LONGEST_NAME: usize = 22;

static NAMES: Mutex<BTreeMap<SetId, String>> = Mutex::new(BTreeMap::new());

/// A name's hash, so that a field stays small, and sorts alike in every process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SetId(u32);

impl SetId {
    /// `None` for text that is no set's name.
    pub fn named(name: &str) -> Option<Self> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.chars().all(is_plain);
        (is_name && name.len() <= LONGEST_NAME).then_some(())?;
        let id = Self(name.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x100_0193)));
        (NAMES.lock().ok()?.entry(id).or_insert_with(|| name.into()) == name).then_some(id)
    }

    pub fn name(self) -> String {
        NAMES.lock().ok().and_then(|names| names.get(&self).cloned()).unwrap_or_default()
    }

    pub fn in_kernel(self, family: Family) -> String {
        format!("{PREFIX}{}-{}", self.name(), family.pick(4, 6))
    }

    pub fn from_kernel(name: &str) -> Option<(Self, Family)> {
        let (name, version) = name.strip_prefix(PREFIX)?.rsplit_once('-')?;
        Some((Self::named(name)?, Family::BOTH.into_iter().find(|family| family.pick("4", "6") == version)?))
    }
}
