//! Changes that are cut short, firewalls that cannot be read, and other people's roots.

use std::collections::BTreeMap;
use std::fs;

use qosctl::engine::{BlindSpot, Intent, Options};
use qosctl::error::{Error, ErrorKind};
use qosctl::journal::Operation::Apply;
use qosctl::model::Table;

use super::{Site, apply_of, foreign_root, policy};
use crate::model::Fault;

#[test]
fn the_next_call_undoes_a_change_that_was_killed_at_any_step() {
    for intent in
        [apply_of(&policy("wan0", 10), None), Intent::Clear { interface: None }, Intent::Rollback { to: None }]
    {
        let mut site = Site::at(20);
        let before = site.model().snapshot();
        let mut step = 0;
        while site.kill(intent.clone(), step) {
            site.call(Intent::Settle).says("cut short, and has now been rolled back");
            assert_eq!((site.model().snapshot(), site.history()), (before.clone(), vec![Apply]));
            step += 1;
        }
        assert!(step > 3);
    }
}

#[test]
fn an_interruption_is_rolled_back_and_leaves_no_record() {
    let mut site = Site::at(20);
    site.model().fault = Some((Fault::Interrupted, 2));
    site.apply(&policy("wan0", 10)).says("RolledBack(Interrupted");
    assert_eq!((site.mbit("wan0"), site.history()), (Some(20), vec![Apply]));
    assert_eq!(site.call(Intent::Settle).text(), "");
}

#[test]
fn recovery_spares_a_root_that_someone_has_installed_since() {
    let mut site = Site::at(20);
    assert!(site.kill(apply_of(&policy("wan0", 10), None), 2));
    *site.root("wan0") = Some(foreign_root(1));
    site.call(Intent::Settle).says("someone else has put a pfifo root on `wan0`");
    assert_eq!(*site.root("wan0"), Some(foreign_root(1)));
}

#[test]
fn only_the_root_that_was_agreed_to_is_replaced_and_it_comes_back() {
    let mut site = Site::bare();
    *site.root("wan0") = Some(foreign_root(2));
    let agreeing =
        |handle| Options { replace: BTreeMap::from([("wan0".into(), foreign_root(handle))]), ..Options::default() };
    for options in [Options::default(), agreeing(1)] {
        site.call_with(apply_of(&policy("wan0", 10), None), &options).says("foreign: [\"wan0\"]");
        assert_eq!(*site.root("wan0"), Some(foreign_root(2)));
    }
    site.call_with(apply_of(&policy("wan0", 10), None), &agreeing(2)).done();
    site.roll_back().done();
    assert_eq!(*site.root("wan0"), Some(foreign_root(2)));
}

fn unreadable(table: Table, traces: Option<&[&str]>) -> Vec<BlindSpot> {
    let traces = traces.map(|names| names.iter().map(|name| name.to_string()).collect());
    vec![BlindSpot { table, error: Error::new(ErrorKind::Program, "unreadable"), traces }]
}

#[test]
fn nothing_succeeds_that_could_leave_unread_rules_behind() {
    let no_rules = "{interface: wan0, uplink: {rate: 5mbit}}";
    let switch = policy("wan0", 20) + "firewall: nftables";
    for traces in [None, Some(&["QOSCTL-wan0-UP"][..])] {
        let mut site = Site::at(20);
        let before = site.model().snapshot();
        site.model().blind = unreadable(Table::Iptables, traces);
        for intent in [
            Intent::Clear { interface: None },
            Intent::Clear { interface: Some("wan0".into()) },
            Intent::Rollback { to: None },
            apply_of(no_rules, None),
            apply_of(&switch, None),
        ] {
            site.call(intent).refused(ErrorKind::Program).says("would stay behind");
        }
        assert_eq!(site.model().snapshot(), before);
    }
}

#[test]
fn an_unreadable_table_that_holds_nothing_of_ours_stops_nothing() {
    let mut site = Site::at(20);
    site.model().blind = unreadable(Table::Nft, Some(&[]));
    site.apply(&policy("wan0", 10)).done();
    site.call(Intent::Clear { interface: None }).done();
}

#[test]
fn a_revert_with_unreadable_rules_restores_the_rest_and_owns_up() {
    let mut site = Site::at(20);
    let before = site.model().snapshot();
    site.try_out(&policy("wan0", 10)).done();
    site.model().blind = unreadable(Table::Iptables, None);
    site.wait(60).says("could not be reverted in full: unreadable");
    assert_eq!(site.mbit("wan0"), Some(20));
    site.model().blind.clear();
    site.call(Intent::Settle);
    assert_eq!(site.model().snapshot(), before);
}

#[test]
fn no_link_in_the_state_directory_is_followed() {
    let names = ["pending.json", "trial.json", "generation-2.json", "next-generation.json", "swept.json"];
    for name in names.into_iter().flat_map(|name| [name.to_owned(), format!("{name}.partial")]) {
        let mut site = Site::at(20);
        let victim = site.directory.path().join("victim");
        fs::write(&victim, "precious").unwrap();
        std::os::unix::fs::symlink(&victim, site.record(&name)).unwrap();
        let told = site.try_out(&policy("wan0", 10)).done().text() + &site.wait(60).text();
        assert_eq!(fs::read_to_string(victim).unwrap(), "precious", "{name}");
        assert!(site.mbit("wan0") == Some(20) && !told.contains("damaged"), "{name}: {told}");
    }

    let mut site = Site::bare();
    let elsewhere = site.directory.path().join("elsewhere");
    [&elsewhere, &site.directory.path().join("state")].into_iter().try_for_each(fs::create_dir).unwrap();
    std::os::unix::fs::symlink(&elsewhere, site.directory.path().join("state/host")).unwrap();
    site.apply(&policy("wan0", 10)).done().says("symbolic link");
    assert_eq!(fs::read_dir(elsewhere).unwrap().count(), 0);
}
