//! A `link` makes each scheduler charge what the line does, on devices with and without a header.

use crate::support::*;

const RATE: f64 = 240e3;

/// cake's ingress mode would charge the packets that it drops from these floods.
const SCHEDULERS: [(&str, &str); 5] = [
    ("htb", "rate: 240kbit"),
    ("hfsc", "rate: 240kbit, scheduler: hfsc"),
    ("qfq", "rate: 240kbit, scheduler: qfq"),
    ("tbf", "rate: 240kbit, scheduler: tbf"),
    ("cake", "rate: 240kbit, scheduler: cake, cake: {ingress: false}"),
];

/// `costs` pairs IP lengths with their bytes on the line.
fn assert_charges(link: &str, costs: &[(usize, f64)]) {
    let bundle = Bundle::new(SCHEDULERS.len(), SCHEDULERS.len());
    let schedulers = [SCHEDULERS, SCHEDULERS].concat();
    let policy = |(_, keys): &(&str, &str)| format!("link: {link}\nuplink: {{{keys}}}\ndownlink: {{{keys}}}");
    bundle.qosctl_with("apply", &schedulers.iter().map(policy).collect::<Vec<_>>()).expect_code(0);

    // New links announce themselves for a while, and those packets would use some of the rate.
    sleep(3.0);

    let mut figures = Vec::new();
    for &(length, cost) in costs {
        let expected = RATE / 8.0 / cost;
        let offered = 1.5 * expected * (length + ETHERNET_HEADER) as f64 * 8.0;
        let (mut loads, mut names) = (Vec::new(), Vec::new());
        for (index, (scheduler, _)) in schedulers.iter().enumerate() {
            loads.push(bundle.upload(index, Family::V4, 9, length, offered));
            loads.push(bundle.download(index, Family::V4, 9, length, offered));
            let device = &bundle.names[index][..3];
            names.extend(["up", "down"].map(|way| format!("{link}, {scheduler}, {device}, {way}, {length} B, 1/s")));
        }
        let rates = packet_rates(&loads, 0.4, if length < 100 { 0.4 } else { 1.0 });
        figures.extend(names.into_iter().zip(rates).map(|(name, rate)| (name, rate, expected)));
    }
    assert_all_within(figures, 1.0);
}

/// 40 bytes of overhead, in cells of 53 bytes that carry 48.
#[test]
#[ignore]
fn atm_charges_whole_cells() {
    assert_charges("pppoe-llcsnap", &[(64, 3.0 * 53.0), (512, 12.0 * 53.0), (1500, 33.0 * 53.0)]);
}

mod long {
    use super::*;

    /// Less than an Ethernet header, and a length on either side of a cell's end.
    #[test]
    #[ignore]
    fn atm_with_a_small_overhead() {
        assert_charges("pppoa-vcmux", &[(134, 3.0 * 53.0), (135, 4.0 * 53.0)]);
    }

    #[test]
    #[ignore]
    fn ptm_charges_65_bytes_for_64() {
        assert_charges("pppoe-ptm", &[(200, 230.0 * 65.0 / 64.0)]);
    }

    #[test]
    #[ignore]
    fn ethernet_charges_a_least_size() {
        assert_charges("ethernet", &[(30, 84.0), (500, 538.0)]);
    }
}
