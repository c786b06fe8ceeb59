//! One budget over several interfaces.

use crate::support::*;

#[test]
#[ignore]
fn two_interfaces_carry_one_budget_together() {
    let bundle = Bundle::new(2, 0);
    let sections = "uplink:
  rate: 10mbit
  qdisc: {kind: pfifo, limit: 20}
  classes: [{name: capped, rate: 2mbit, ceil: 2mbit, match: [{dport: 1}]}, {name: other}]
downlink: {rate: 10mbit, mirror: true}";
    bundle.gateway.apply(&format!("interface: [wan0, wan1]\nshared: true\nfirewall: nftables\n{sections}"));

    let mut loads = Vec::new();
    for (port, offered) in [(2, 5.0 * MBIT), (1, 1.5 * MBIT)] {
        loads.extend([0, 1].map(|link| bundle.upload(link, FAMILIES[link], port, 1486, offered)));
    }
    for (port, offered) in [(2, 5.0 * MBIT), (1, 1.5 * MBIT)] {
        loads.extend([0, 1].map(|link| bundle.download(link, FAMILIES[link], port, 1486, offered)));
    }
    let kbit: Vec<f64> = packet_rates(&loads, 0.2, 1.0).iter().map(|rate| rate * 12.0).collect();
    assert!(kbit.iter().all(|rate| *rate > 0.0), "{kbit:?}");
    let figures = [("up", &kbit[..4]), ("down", &kbit[4..])].map(|(way, kbit)| {
        [
            (format!("{way}, kbit/s"), kbit.iter().sum(), 10e3),
            (format!("{way}, capped, kbit/s"), kbit[2] + kbit[3], 2e3),
        ]
    });
    assert_all_within(figures.concat(), 3.0);
}
