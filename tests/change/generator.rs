//! The generator throws invalid drafts away, which could quietly narrow the property tests.

use std::collections::BTreeSet;

use qosctl::model::{Kind, Role};

use crate::common::random::{Edit, Generator, MATCH_KEYS, Variety};

#[test]
fn random_policies_use_every_key_kind_parameter_and_edit() {
    let mut generator = Generator::new(1, Variety { interfaces: &["wan0", "wan1"], ..Variety::everything() });
    let (mut text, mut edits) = (String::new(), BTreeSet::new());
    for _ in 0..400 {
        let policy = generator.policy();
        let edited = generator.edit(&policy);
        edits.extend(edited.last_edit);
        text += &edited.yaml();
    }
    assert_eq!(edits, BTreeSet::from(Edit::ALL));

    let keys = ["not", "mirror", "per_host", "separate", "mark", "mark_mask", "link", "shared", "latency", "hash_keys"];
    let schedulers = ["hfsc", "qfq", "tbf", "cake", "none"].map(|name| format!("scheduler: {name}"));
    for wanted in keys.iter().chain(&MATCH_KEYS).map(|key| format!("{key}: ")).chain(schedulers) {
        assert!(text.contains(&wanted), "no policy has `{wanted}`");
    }
    for kind in Kind::LEAVES {
        let queues: Vec<_> = text.lines().filter(|line| line.contains(&format!("kind: {},", kind.name()))).collect();
        for param in kind.params().iter().filter(|param| param.role != Role::Derived) {
            let key = format!(" {}: ", param.name());
            assert!(queues.iter().any(|queue| queue.contains(&key)), "no {} has `{key}`", kind.name());
        }
    }
}

#[test]
fn a_seed_always_gives_the_same_policies() {
    for variety in [Variety::everything(), Variety::small_kernel(), Variety::uplink_htb()] {
        let run = || {
            let mut generator = Generator::new(7, variety);
            let first = generator.policy();
            generator.successor(&first).yaml()
        };
        assert_eq!(run(), run());
    }
}
