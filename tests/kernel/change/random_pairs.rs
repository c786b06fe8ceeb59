//! For random policies A and B: A then B is B alone, a second plan is empty, and rollback gives A.
//!
//! The lab starts processes slowly, so this calls the library as the command line does, and lists a
//! firewall table only after a step has written to it.

use std::collections::BTreeMap;

use qosctl::apply::{Commit, Outcome, Prepared, Request, Session};
use qosctl::journal::Action;
use qosctl::model::{Table, Tree};
use qosctl::source::Input;

use crate::common::Witness;
use crate::common::random::{Generator, Variety, input};
use crate::support::{Namespace, Snapshot, lab_setting};

const PAIRS_A_SEED: u64 = 10;

/// A session, on a thread inside its namespace.
struct Machine<'a> {
    host: &'a Namespace,
    session: Session,
    /// `None` for a table that has been written to since it was listed.
    listings: BTreeMap<Table, Option<String>>,
}

impl<'a> Machine<'a> {
    fn open(host: &'a Namespace) -> Self {
        Self { host, session: Session::open(&host.path("state"), || ()).unwrap(), listings: BTreeMap::new() }
    }

    fn prepare(&mut self, mut input: Input) -> Prepared {
        let request = Request { inputs: std::slice::from_mut(&mut input), ..Request::default() };
        self.session.prepare(request).unwrap().unwrap_or_else(|| panic!("{:?}", input.problems))
    }

    fn commit(&mut self, prepared: &Prepared, action: Action) {
        let outcome = self.session.commit(prepared, &Commit { action, ..Commit::default() }).unwrap();
        assert!(matches!(outcome, Outcome::Done), "{action:?}: {outcome:?}");
        self.listings.extend(prepared.plan.steps.iter().filter_map(|step| Some((step.table()?, None))));
    }

    fn apply(&mut self, input: Input) -> Vec<Tree> {
        let prepared = self.prepare(input);
        self.commit(&prepared, Action::Apply);
        prepared.new_trees
    }

    fn roll_back_to(&mut self, generation: u64) {
        let mut goal = self.session.destination(Some(generation)).unwrap();
        let request = Request { inputs: &mut goal.inputs, remove: goal.remove, ..Request::default() };
        let prepared = self.session.prepare(request).unwrap().unwrap();
        self.commit(&prepared, Action::Rollback { to: generation });
    }

    fn clear(&mut self) {
        let prepared = self.session.prepare(Request { remove_all: true, ..Request::default() }).unwrap().unwrap();
        self.commit(&prepared, Action::Clear);
    }

    fn snapshot(&mut self) -> Snapshot {
        for (table, listing) in &mut self.listings {
            listing.get_or_insert_with(|| self.host.program_snapshot(table.name()));
        }
        let links = self.session.system.links.iter().map(|link| (&link.name, (link.up, link.txqueuelen)));
        Snapshot {
            links: format!("{:?}", BTreeMap::from_iter(links)),
            tc: self.host.tc_snapshot().lines().map(without_self_tuned).collect(),
            firewall: self.listings.values().flatten().cloned().collect(),
        }
    }
}

/// Drops the values that the kernel sets by itself: HTB copies `direct_qlen` from the device.
fn without_self_tuned(line: &str) -> String {
    let mut words: Vec<&str> = line.split(' ').collect();
    for (sign, key) in
        [("htb", "direct_qlen"), ("qfq", "maxpkt"), ("adaptive", "probability"), ("autorate-ingress", "bandwidth")]
    {
        if let Some(at) = words.iter().position(|word| *word == key).filter(|_| words.contains(&sign)) {
            words.drain(at..at + 2);
        }
    }
    words.join(" ") + "\n"
}

/// Goes forward through a run of policies, then back through their generations. Each one is also
/// applied to a cleared machine, with the class ids and marks that it got on the way.
fn walk(seed: u64, pairs: u64, variety: Variety) {
    let mut generator = Generator::new(seed, variety);
    let sketches = std::iter::successors(Some(generator.policy()), |a| Some(generator.successor(a)));
    let policies: Vec<String> = sketches.take(pairs as usize + 1).map(|sketch| sketch.yaml()).collect();
    let witness = |a: usize, b: usize| Witness(format!("seed {seed}, from\n{}to\n{}", policies[a], policies[b]));

    let host = Namespace::with_wan();
    let stations = host.enter(|| {
        let mut machine = Machine::open(&host);
        let mut stations = Vec::new();
        for (index, policy) in policies.iter().enumerate() {
            let _witness = witness(index.saturating_sub(1), index);
            let ids = machine.apply(input(policy));
            let again = machine.prepare(input(policy));
            assert_eq!(again.plan.steps, [], "a second plan");
            assert!(!machine.session.is_news(&again), "a second apply would add to the history");
            stations.push((machine.session.latest.number, ids, machine.snapshot()));
        }
        for (index, (generation, _, snapshot)) in stations.iter().enumerate().rev().skip(1) {
            let _witness = witness(index + 1, index);
            machine.roll_back_to(*generation);
            machine.snapshot().assert_same(snapshot);
        }
        stations
    });

    let host = Namespace::with_wan();
    host.enter(|| {
        let mut machine = Machine::open(&host);
        for (index, (_, ids, after_a)) in stations.into_iter().enumerate().skip(1) {
            let _witness = witness(index - 1, index);
            machine.clear();
            machine.apply(Input { earlier: Some(ids), ..input(&policies[index]) });
            machine.snapshot().assert_same(&after_a);
        }
    });
}

/// Goes on after a failure, so that one long run finds all that it can.
fn check(first_seed: u64, pairs: u64, variety: Variety) {
    let fails = |(seed, done): &(u64, u64)| {
        let count = PAIRS_A_SEED.min(pairs - done);
        let failed = std::panic::catch_unwind(|| walk(*seed, count, variety)).is_err();
        println!("  seed {seed}, {count} pairs: {}", if failed { "broken" } else { "hold" });
        failed
    };
    let failed: Vec<_> = (first_seed..).zip((0..pairs).step_by(PAIRS_A_SEED as usize)).filter(fails).collect();
    assert_eq!(failed, []);
}

mod host {
    use super::*;

    #[test]
    #[ignore]
    fn a_sample_holds() {
        check(1, lab_setting("PAIRS", 40), Variety::small_kernel());
    }
}

mod both_labs {
    use super::*;

    #[test]
    #[ignore]
    fn a_sample_holds() {
        check(1, 5, Variety::everything());
    }

    mod long {
        use super::*;

        #[test]
        #[ignore]
        fn hundreds_hold() {
            check(lab_setting("SEED", 100), lab_setting("PAIRS", 200), Variety::everything());
        }

        /// Several times as many trees and queues for the time, since no firewall program runs.
        #[test]
        #[ignore]
        fn so_do_hundreds_with_no_rules() {
            let variety = Variety { match_keys: &[], marks: false, many_hosts: false, ..Variety::everything() };
            check(lab_setting("SEED", 300), lab_setting("PAIRS", 200), variety);
        }
    }
}
