//! Latency under four TCP flows each way, for each kind of queue.

mod long {
    use std::thread;

    use crate::articles::chart;
    use crate::articles::probes::{load_both_ways, udp_echoes};
    use crate::support::*;

    const BASE_MS: u32 = 20;
    const PROBES: usize = 400;
    const FIREQOS: &str = "interface46 wan0 world bidirectional input rate 47500kbit output rate 9500kbit\n";

    fn shape(gateway: &Namespace, name: &str) {
        let with = |setting: &str| drop(gateway.apply(&example("one-queue").replace("qdisc: fq_codel", setting)));
        match name {
            "no shaping" => {}
            "FireQOS" => drop(gateway.run(&format!("fireqos {} start", gateway.write("fireqos.conf", FIREQOS)))),
            "cake" => with("scheduler: cake"),
            kind => with(&format!("qdisc: {kind}")),
        }
    }

    /// Prints a table row, and returns both kinds of probe together.
    fn measure(name: &str) -> RoundTrips {
        let site = Site::with_modem("10mbit", "50mbit", BASE_MS);
        shape(&site.gateway, name);
        let [up, down] = load_both_ways(&site, [5001, 5002, 5003, 5004]);
        sleep(3.0);
        let ping = Ping::start(&site.lan, Family::V4.far(), PROBES, 0.01);
        let (udp, up, down) = thread::scope(|threads| {
            let udp = threads.spawn(|| udp_echoes(&site, 7, PROBES, 0.01));
            let up = threads.spawn(|| TcpFlow::goodput(&up, 5.0));
            let down = threads.spawn(|| TcpFlow::goodput(&down, 5.0));
            (udp.join().unwrap(), up.join().unwrap(), down.join().unwrap())
        });
        let icmp = ping.finish();
        let above_base = |trips: &RoundTrips| {
            [50, 99].map(|rank| format!("{:.1}", trips.percentile(rank) - f64::from(BASE_MS))).join(" / ")
        };
        let lost = icmp.lost + udp.lost;
        println!(
            "| {name} | {:.2} / {:.1} | {} | {} | {lost} |",
            up / MBIT,
            down / MBIT,
            above_base(&icmp),
            above_base(&udp)
        );
        let mut milliseconds = [icmp.milliseconds, udp.milliseconds].concat();
        milliseconds.sort_by(f64::total_cmp);
        RoundTrips { milliseconds, lost }
    }

    #[test]
    #[ignore]
    fn fair_queues_keep_probes_near_the_base() {
        println!();
        let curves = ["no shaping", "pfifo_fast", "sfq", "codel", "FireQOS", "cake", "fq_codel"]
            .map(|name| (name, measure(name)));
        chart::latency_cdf(&curves, BASE_MS.into()).lines().for_each(|line| println!("svg: {line}"));
        let delay = |index: usize| curves[index].1.percentile(99) - f64::from(BASE_MS);
        assert!(delay(0) > 100.0 && delay(5) < 5.0 && delay(6) < 5.0);
    }
}
