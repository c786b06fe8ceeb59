//! Names as their hashes, so that a field stays small, and sorts alike in every process.

use std::collections::BTreeMap;
use std::sync::Mutex;

static NAMES: Mutex<BTreeMap<u32, String>> = Mutex::new(BTreeMap::new());

/// `None` if another name has its hash.
pub fn intern(name: &str) -> Option<u32> {
    let hash = name.bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x100_0193));
    (NAMES.lock().ok()?.entry(hash).or_insert_with(|| name.into()) == name).then_some(hash)
}

pub fn spelling(hash: u32) -> String {
    NAMES.lock().ok().and_then(|names| names.get(&hash).cloned()).unwrap_or_default()
}
