//! Records with any part of them damaged.

use std::fs;

use fastrand::Rng;
use qosctl::engine::{Intent, Options};
use serde_json::{Value, json};

use super::{Site, apply_of, policy};
use crate::common::{Witness, damaged};

/// Still JSON, with one value replaced.
fn mutate(value: &mut Value, rng: &mut Rng) {
    match value {
        Value::Array(items) => rng.choice(items).into_iter().for_each(|item| mutate(item, rng)),
        Value::Object(fields) => rng.choice(fields.values_mut()).into_iter().for_each(|field| mutate(field, rng)),
        Value::String(text) => *text = damaged(text, rng),
        _ => *value = rng.choice([json!(0), json!(65_535), json!(u32::MAX), json!(u64::MAX), json!(null)]).unwrap(),
    }
}

#[test]
fn whatever_becomes_of_a_record_the_link_can_be_shaped() {
    for seed in 0..400 {
        let (mut site, mut rng) = (Site::at(30), Rng::with_seed(seed));
        let file = ["generation-1.json", "trial.json", "pending.json"][seed as usize % 3];
        match file {
            "trial.json" => drop(site.try_out(&policy("wan0", 20)).done()),
            "pending.json" => assert!(site.kill(apply_of(&policy("wan0", 20), None), 3)),
            _ => drop(site.apply(&policy("wan0", 20)).done()),
        }
        let text = fs::read_to_string(site.record(file)).unwrap();
        let mut record: Value = serde_json::from_str(&text).unwrap();
        mutate(&mut record["record"], &mut rng);
        let text = if seed % 4 == 0 { damaged(&text, &mut rng) } else { record.to_string() };
        fs::write(site.record(file), &text).unwrap();

        let _witness = Witness(format!("seed {seed}, {file}: {text}"));
        site.wait(60);
        site.roll_back();
        site.call(Intent::Clear { interface: None }).done();
        // With its handle damaged, a root comes back as someone else's.
        let replace = site.root("wan0").iter().map(|root| ("wan0".into(), root.clone())).collect();
        site.call_with(apply_of(&policy("wan0", 10), None), &Options { replace, ..Options::default() }).done();
        assert_eq!(site.mbit("wan0"), Some(10));
    }
}
