use qosctl::bindings::Bindings;
use qosctl::engine::{Event, Intent, Options};
use qosctl::error::ErrorKind;
use qosctl::source::{Input, Source};

use super::{Site, apply_of, policy};

#[test]
fn repeated_rollbacks_reach_every_generation_that_was_kept() {
    let mut site = Site::bare();
    for mbit in 1..=25 {
        site.apply(&policy("wan0", mbit)).done();
    }
    assert_eq!(site.history().len(), 20);
    for mbit in (6..25).rev() {
        site.roll_back().done();
        assert_eq!(site.mbit("wan0"), Some(mbit));
    }
    site.roll_back().refused(ErrorKind::Usage).says("no generation 5");
}

#[test]
fn a_rollback_after_a_revert_passes_over_the_trial() {
    let mut site = Site::at(30);
    site.apply(&policy("wan0", 20)).done();
    site.try_out(&policy("wan0", 10)).done();
    site.wait(60);
    site.roll_back().done();
    assert_eq!(site.mbit("wan0"), Some(30));
}

#[test]
fn a_generation_keeps_what_its_names_meant() {
    let text = policy("wan0", 20).replace("dport: 20", "dport: ledger, user: clerk");
    let bindings = Bindings {
        services: [("ledger".into(), 7001)].into(),
        users: [("clerk".into(), 4242)].into(),
        ..Bindings::default()
    };
    let mut site = Site::bare();
    let inputs = vec![Input::new(Source { bindings, ..Source::new("policy.yaml", &text) })];
    site.call(Intent::Apply { inputs, confirm: None }).done();
    let first = site.model().snapshot();

    // This machine knows neither name.
    site.apply(&text).says("problem:");
    site.apply(&policy("wan0", 10)).done();
    site.reboot();
    site.roll_back().done();
    assert_eq!(site.model().snapshot(), first);
}

#[test]
fn what_changes_nothing_adds_no_generation() {
    let mut site = Site::at(20);
    site.apply(&format!("# The same.\n{}", policy("wan0", 20))).done();
    *site.root("wan0") = None;
    site.apply(&policy("wan0", 20)).done();
    site.call_with(apply_of(&policy("wan0", 10), None), &Options { dry_run: true, ..Options::default() })
        .says("planned");
    assert_eq!((site.mbit("wan0"), site.history().len()), (Some(20), 1));
}

#[test]
fn whoever_stays_in_a_shared_budget_has_not_drifted() {
    let shared = policy("[wan0, wan1]", 20) + "shared: true";
    for leaving in ["wan0", "wan1"] {
        for intent in [Intent::Clear { interface: Some(leaving.into()) }, apply_of(&policy(leaving, 5), None)] {
            let mut site = Site::bare();
            site.apply(&shared).done();
            site.call(intent).done();
            let told = site.call(Intent::Rollback { to: Some(2) }).done();
            let Some(Event::Changed(change)) = told.0.last() else { unreachable!() };
            assert_eq!(change.prepared.transition.plan.steps, []);
        }
    }
}

#[test]
fn an_interface_that_its_file_no_longer_names_stays_shaped_with_a_warning() {
    let mut site = Site::at(20);
    site.apply(&policy("wan1", 20)).done().says("no longer names `wan0`, which stays shaped");
    assert_eq!(["wan0", "wan1"].map(|name| site.mbit(name)), [Some(20); 2]);
}
