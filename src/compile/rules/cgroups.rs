//! The `cgroup` key. The kernel knows a cgroup by its id, so the rules change each time that it is made anew.

use super::writer::Writer;
use crate::matching::{Case, Field, Test, Values};
use crate::model::{AddressSet, Effect, Guard};

/// Where a rule in POSTROUTING can ask the socket, its test takes the id as its value.
pub fn as_of_now(writer: &Writer, whole: Case) -> Option<Case> {
    whole.tests().try_fold(whole.clone(), |case, (field, test)| {
        let Field::Within(cgroup) = field else { return Some(case) };
        match writer.cgroups.get(&cgroup) {
            Some(_) if !writer.abilities().sees_sockets => Some(case),
            Some(Some(id)) => case.ignoring(field).and(field, Test { values: Values::one(*id), ..test.clone() }),
            _ => test.holds(None).then(|| case.ignoring(field)),
        }
    })
}

/// Elsewhere, a rule in OUTPUT keeps each cgroup's connections in a set.
pub fn note_connections(writer: &mut Writer) {
    if writer.cgroups.is_empty() || writer.abilities().sees_sockets {
        return;
    }
    let chain = writer.name("CGROUP");
    writer.hook("OUTPUT", &Case::ANY, &chain);
    for (cgroup, id) in writer.cgroups.clone() {
        writer.add_set(writer.abilities().set_table, cgroup.set(), AddressSet::of_connections());
        let sender = Guard::Sender { level: cgroup.path().split('/').count() as u8, hash: hash(id.unwrap_or(0)) };
        writer.when(&chain, &[sender], Effect::Remember(cgroup));
    }
}

/// What nft's `jhash ... mod 0x80000000 seed 0` makes of an id. nft would list the id itself as a
/// path, and a firewall that was saved so does not load before its service has started.
fn hash(id: u64) -> u32 {
    const START: u32 = 0xdead_beef + size_of::<u64>() as u32;
    let bytes = u64::from_le_bytes(id.to_ne_bytes());
    let mut words = [bytes as u32, (bytes >> 32) as u32, 0].map(|word| word.wrapping_add(START));
    for (round, bits) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let (own, other) = ((round + 2) % 3, words[(round + 1) % 3]);
        words[own] = (words[own] ^ other).wrapping_sub(other.rotate_left(bits));
    }
    words[2] >> 1
}
