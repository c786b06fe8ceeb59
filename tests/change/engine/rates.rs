//! The cheap path.

use std::fs;

use qosctl::engine::Intent;
use qosctl::error::ErrorKind;
use qosctl::model::Direction;
use qosctl::policy::RateChange;
use qosctl::units::parse_share;

use super::{Site, apply_of, policy};
use crate::common::Witness;
use crate::common::random::{Generator, Variety};
use crate::model::Fault;

fn set(class: Option<&str>, rate: &str) -> Intent {
    let (class, rate) = (class.map(String::from), parse_share(rate).ok());
    Intent::Retune {
        interface: "wan0".into(),
        change: Some(RateChange { direction: Direction::Uplink, class, rate, ceil: None, is_adapted: false }),
    }
}

fn reset() -> Intent {
    Intent::Retune { interface: "wan0".into(), change: None }
}

#[test]
fn rates_change_in_place_with_no_firewall_and_no_disk() {
    let mut site = Site::at(20);
    let files = |site: &Site| {
        let entries = fs::read_dir(site.record("")).unwrap().flatten();
        Vec::from_iter(entries.map(|entry| (entry.file_name(), entry.metadata().unwrap().modified().unwrap())))
    };
    let (before, written, readings) = (site.model().snapshot(), files(&site), site.model().firewall_readings);
    site.model().emptied.clear();
    site.call(set(None, "7mbit")).done();
    let mut edited = Site::at(20);
    edited.apply(&policy("wan0", 20).replace("  rate: 20mbit", "  rate: 7mbit")).done();
    assert_eq!(site.model().snapshot(), edited.model().snapshot());

    site.call(reset()).done();
    assert_eq!((site.model().snapshot(), files(&site), site.model().firewall_readings), (before, written, readings));
    assert!(site.model().emptied.is_empty());
}

#[test]
fn they_last_until_their_policy_is_replaced_or_the_machine_restarts() {
    let mut site = Site::at(20);
    site.configure("wan0.yaml", &policy("wan0", 20));
    site.call(set(None, "50%")).done();
    *site.root("wan0") = None;
    site.hook("wan0").done();
    assert_eq!(site.mbit("wan0"), Some(10));

    site.try_out(&policy("wan0", 30)).done();
    site.wait(60);
    site.hook("wan0").done();
    assert_eq!(site.mbit("wan0"), Some(10));

    site.apply(&policy("wan0", 30)).done();
    site.roll_back().done();
    assert_eq!(site.mbit("wan0"), Some(20));

    site.call(set(None, "50%")).done();
    site.reboot();
    site.hook("wan0").done();
    assert_eq!(site.mbit("wan0"), Some(20));
}

#[test]
fn an_interface_that_returns_to_a_shared_budget_gets_its_rates() {
    let mut site = Site::bare();
    site.apply(&(policy("[wan0, wan1]", 20) + "shared: true")).done();
    site.apply(&policy("wan0", 5)).done();
    let Intent::Retune { change, .. } = set(None, "9mbit") else { unreachable!() };
    site.call(Intent::Retune { interface: "wan1".into(), change }).done();
    site.roll_back().done();
    let ifb = site.model().state.devices.keys().find(|name| name.starts_with("qsu-")).unwrap().clone();
    assert_eq!(site.mbit(&ifb), Some(9));
}

#[test]
fn rates_that_cannot_be_change_nothing() {
    let mut site = Site::at(20);
    let before = site.model().snapshot();
    site.call(set(Some("c20"), "21mbit")).refused(ErrorKind::Usage);
    site.call(set(Some("c2"), "1mbit")).refused(ErrorKind::Usage);
    site.model().fault = Some((Fault::Refused, 1));
    site.call(set(None, "5mbit")).says("RolledBack");
    site.apply(&policy("wan0", 20)).done();
    assert_eq!(site.model().snapshot(), before);

    *site.root("wan0") = None;
    site.call(set(None, "5mbit")).refused(ErrorKind::Refused).says("drifted");
}

#[test]
fn any_policy_takes_other_rates_and_loses_no_queue() {
    let mut tuned = 0;
    for seed in 0..150 {
        let policy = Generator::new(seed, Variety::everything()).policy().yaml();
        let (mut site, _witness) = (Site::bare(), Witness(policy.clone()));
        site.call(apply_of(&policy, None)).done();
        let before = site.model().snapshot();
        site.model().emptied.clear();
        let told = site.call(set(None, "130%"));
        if told.is_done() {
            tuned += 1;
            site.call(reset()).done();
        } else {
            told.refused(ErrorKind::Usage);
        }
        // The kernel empties a red queue at any change, and its limits follow the rate.
        assert!(site.model().emptied.is_empty() || policy.contains("kind: red"));
        assert_eq!(site.model().snapshot(), before);
    }
    assert!(tuned > 100, "{tuned}");
}
