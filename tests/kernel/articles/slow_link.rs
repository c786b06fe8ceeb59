//! The aim of "Journey to the Center of the Linux Kernel": 30 ms on a loaded 1,600 kbit uplink.

mod long {
    use std::thread;

    use crate::articles::probes::{keystrokes, load_both_ways, udp_echoes};
    use crate::support::*;

    #[test]
    #[ignore]
    fn interactive_traffic_stays_within_30_ms() {
        let site = Site::with_modem("1700kbit", "17mbit", 10);
        site.gateway.apply(&example("slow-dsl"));
        // One of the uploads is an scp, on the keystrokes' port.
        let [up, down] = load_both_ways(&site, [22, 80, 443, 5001]);
        sleep(3.0);
        let ping = Ping::start(&site.lan, Family::V4.far(), 300, 0.067);
        let (dns, ssh, goodput) = thread::scope(|threads| {
            let dns = threads.spawn(|| udp_echoes(&site, 53, 300, 0.067));
            let ssh = threads.spawn(|| keystrokes(&site, 300, 0.05));
            let goodput = [&up, &down].map(|flows| TcpFlow::goodput(flows, 9.0));
            (dns.join().unwrap(), ssh.join().unwrap(), goodput)
        });
        println!("\n  TCP: {:.2} Mbit up, {:.1} Mbit down", goodput[0] / MBIT, goodput[1] / MBIT);
        let probes = [("ping", ping.finish()), ("DNS", dns), ("ssh keystroke", ssh)];
        for (name, trips) in &probes {
            println!("| {name} | {:.1} | {:.1} | {} |", trips.percentile(50), trips.percentile(99), trips.lost);
        }
        assert!(probes.iter().all(|(_, trips)| trips.percentile(99) <= 30.0 && trips.lost == 0));
        assert!(goodput[0] > 1.0 * MBIT && goodput[1] > 13.0 * MBIT, "the link was not full");
    }
}
