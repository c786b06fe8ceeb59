//! Importing a compiled policy gives one that compiles to the same, with no kernel in between.

mod common;

use std::collections::BTreeMap;

use common::random::{Generator, Variety, input};
use qosctl::import::{Live, import};
use qosctl::model::{Features, LinkFacts};
use qosctl::plan::{self, Scope};

/// The import of `policy`, or why it would change something.
fn round_trip(policy: &str, features: &Features) -> Result<String, String> {
    let links: BTreeMap<String, LinkFacts> = ["wan0", "wan1"].map(|name| (name.into(), LinkFacts::default())).into();
    // The command shows `import` a link that adapts at its full rate.
    let at_full_rates = |text: &str| {
        let mut input = input(text);
        let sections = input.policy.iter_mut().flat_map(|policy| &mut policy.sections);
        sections.flat_map(|section| &mut section.adapt).for_each(|adapt| adapt.value.start = adapt.value.most);
        input
    };
    let applied = at_full_rates(policy).compile(features, &links, &[]);
    let imported = import(&Live {
        interface: "wan0",
        state: &applied.state,
        links: &links,
        features,
        firewall: &Default::default(),
        roots: &applied.state,
        recorded: input(policy).policy.as_ref(),
        labels: &applied.trees,
        settings: applied.state.devices["wan0"].settings.keys().copied().collect(),
    });
    let text = imported.policy.unwrap_or_default();
    let mut again = at_full_rates(&text);
    let mut wanted = again.compile(features, &links, &applied.trees).state;
    let scope = Scope::of(again.groups.iter().flatten());
    scope.fit(&mut wanted, &applied.state);
    let steps = plan::plan(&applied.state, &scope.overlay(&applied.state, &wanted)).steps;
    match again.is_valid() && steps.is_empty() && imported.notes.is_empty() {
        true => Ok(text),
        false => Err(format!(
            "{policy}\nwas imported as\n{text:.3000}\nwhich takes {:.1500}",
            format!("{:?}", steps.first())
        )),
    }
}

#[test]
fn random_policies_come_back_as_the_same_kernel_state() {
    let count = std::env::var("QOSCTL_SAMPLES").map_or(40, |text| text.parse().unwrap());
    let failures: Vec<String> = (0..count)
        .filter_map(|seed| {
            let (variety, features) = match seed % 4 {
                0 => (Variety::small_kernel(), Features { fw: false, ..Features::default() }),
                _ => (Variety { interfaces: &["wan0", "wan1"], ..Variety::everything() }, Features::default()),
            };
            let failure = round_trip(&Generator::new(seed, variety).policy().yaml(), &features).err();
            failure.map(|failure| format!("seed {seed}:\n{failure}"))
        })
        .collect();
    // The kernel keeps a burst as a time, so its size is rounded, and `mirror` scales the two differently.
    // Quanta at their bounds do not show the r2q.
    for failure in &failures {
        let causes = ["mirror: true", "a tbf with burst", "had a quantum of"];
        assert!(causes.iter().any(|cause| failure.contains(cause)), "{failure}");
        assert!(failure.contains("not quite what the kernel holds"), "{failure}");
    }
    println!("{} of {count} differ, and say so", failures.len());
    assert!(failures.len() as u64 * 10 <= count);
}

#[test]
fn a_burst_that_shows_only_in_the_mirror_comes_back_beside_one_in_bytes() {
    let policy = "\
interface: wan0
uplink:
  rate: 2mbit
  classes:
    - {name: mail, rate: 380kbit, cburst: 3ms, match: [{user: 0}]}
    - {name: ssh, rate: 900kbit, burst: 10904, match: [{dport: 22}]}
    - {name: other}
downlink: {rate: 95mbit, mirror: true}
";
    let imported = round_trip(policy, &Features::default()).unwrap();
    assert!(imported.contains("cburst: 3ms") && imported.contains("burst: 10904,"), "{imported}");
}

#[test]
fn defaults_are_left_out_and_lists_are_folded() {
    let policy = "\
interface: wan0
link: pppoe-ptm
uplink:
  rate: 10mbit
  default: other
  classes:
    - {name: \"a: \\\"b\\\" #c\", rate: 1mbit, ceil: 2mbit, prio: 0, match: [{port: [53, 853]}]}
    - {name: pings, rate: 1mbit, burst: 15k, match: [{proto: icmp}, {host: [10.0.0.3, \"fd00::3\"]}]}
    - {name: guests, rate: 2mbit, per_host: {network: 10.0.8.0/26, ceil: 1mbit}}
    - {name: other, rate: 6mbit, qdisc: {kind: sfq, limit: 32}}
downlink:
  rate: 50mbit
  mirror: true
";
    assert_eq!(round_trip(policy, &Features::default()), Ok(format!("# Imported from wan0.\n{policy}")));
}

#[test]
fn every_example_comes_back_under_both_firewalls() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/examples")).unwrap();
    let paths = files.map(|file| file.unwrap().path()).filter(|path| path.extension().is_some_and(|end| end == "yaml"));
    let policies: Vec<String> = paths.map(|path| std::fs::read_to_string(path).unwrap()).collect();
    assert!(policies.len() >= 10);
    for (policy, iptables) in policies.iter().flat_map(|policy| [(policy, true), (policy, false)]) {
        if let Err(failure) = round_trip(policy, &Features { iptables, ..Features::default() }) {
            panic!("{failure}");
        }
    }
}
