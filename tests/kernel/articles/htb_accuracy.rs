//! Tables 4 to 8 of Yaron Benita's "Analysis of the HTB Queuing Discipline".

mod long {
    use std::time::Instant;

    use crate::support::*;

    /// A UDP port, a frame size, and the Mbit offered.
    type Stream = (u16, usize, f64);

    /// Sends the streams from the gateway, and requires each set of ports to carry its Mbit
    /// within 1%, unless the emulated CPU could not even offer them. Returns whether it could.
    fn row(site: &Site, table: u8, streams: &[Stream], expected: &[(&[u16], f64)]) -> bool {
        let flood = |(port, frame, offered): &Stream| {
            let packet = Packet::udp((Family::V4.wan(), *port), (Family::V4.unanswering(), *port));
            Flood::start(&site.gateway, &packet.ip_length(frame - ETHERNET_HEADER), offered * MBIT)
        };
        let started = Instant::now();
        let floods: Vec<Flood> = streams.iter().map(flood).collect();
        sleep(0.2);
        // Long enough for one frame more or less to be far below 1%.
        let slowest = expected.iter().map(|(_, rate)| *rate).fold(f64::MAX, f64::min);
        let recording = site.record_uplink((2.0 / slowest).max(0.3));
        let bits: f64 = floods
            .into_iter()
            .zip(streams)
            .map(|(flood, (_, frame, _))| flood.stop() as f64 * *frame as f64 * 8.0)
            .sum();
        let kept_up = bits / started.elapsed().as_secs_f64()
            > 0.95 * streams.iter().map(|(.., offered)| offered * MBIT).sum::<f64>();

        let offered: Vec<String> =
            streams.iter().map(|(_, frame, offered)| format!("{offered:.1} at {frame} B")).collect();
        let measured: Vec<f64> = expected
            .iter()
            .map(|(ports, _)| recording.rate(|frame| ports.contains(&frame.destination.port())) / MBIT)
            .collect();
        let worst = measured
            .iter()
            .zip(expected)
            .map(|(measured, (_, rate))| (measured / rate - 1.0).abs() * 100.0)
            .fold(0.0, f64::max);
        let list = |values: Vec<String>| values.join(", ");
        println!(
            "| {table} | {} | {} | {} | {worst:.2}%{} |",
            list(offered),
            list(expected.iter().map(|(_, rate)| format!("{rate:.2}")).collect()),
            list(measured.iter().map(|rate| format!("{rate:.2}")).collect()),
            if worst <= 1.0 { "" } else { ", CPU-bound" }
        );
        assert!(worst <= 1.0 || !kept_up);
        sleep(0.5);
        worst <= 1.0
    }

    #[test]
    #[ignore]
    fn rates_hold_within_1_percent() {
        println!();
        let site = Site::direct();
        let one_level =
            |rate: f64| drop(site.gateway.apply(&example("htb-one-level").replace("30mbit", &format!("{rate}mbit"))));
        for (table, rate) in [(4, 30.0), (5, 15.0), (5, 8.0)] {
            one_level(rate);
            for frame in [64, 512, 1500] {
                let offered = if frame == 64 { rate * 32.0 / 30.0 } else { 50.0 };
                assert!(row(&site, table, &[(5204, frame, offered)], &[(&[5204], rate)]) || frame == 64);
            }
        }

        one_level(30.0);
        for small in [64, 512] {
            let met = row(
                &site,
                6,
                &[(5204, small, 15.0), (5205, 512, 20.0), (9, 512, 4.0)],
                &[(&[5204, 5205], 27.0), (&[9], 3.0)],
            );
            assert!(met || small == 64);
        }
        site.gateway.apply(&example("htb-two-levels"));
        for small in [64, 512] {
            let streams = [(9, 512, 5.0), (5204, small, 15.0), (5205, small, 10.0), (5206, 512, 20.0)];
            assert!(
                row(&site, 7, &streams, &[(&[9], 2.0), (&[5204], 10.0), (&[5205], 5.0), (&[5206], 13.0)])
                    || small == 64
            );
        }
        one_level(1.8);
        let streams = [5204, 5205, 5206].map(|port| (port, 512, 5.0));
        assert!(row(&site, 8, &streams, &[(&[5204], 0.6), (&[5205], 0.6), (&[5206], 0.6)]));
    }
}
