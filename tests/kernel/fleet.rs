//! examples/ansible/rollout.yml, with a namespace for each gateway.

mod host {
    use crate::support::*;
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::path::Path;

    /// A gateway that is shaped to this rate cannot be reached.
    const CUTS_OFF: &str = "64Kbit";

    struct Fleet {
        controller: Namespace,
        gateways: [Namespace; 2],
    }

    impl Fleet {
        /// Ansible's local connection reaches each gateway through the Python that it is given.
        fn new() -> Self {
            let (controller, gateways) = (Namespace::new("control"), [(); 2].map(|()| Namespace::with_wan()));
            let mut inventory = "[gateways]\n".to_string();
            for (index, gateway) in gateways.iter().enumerate() {
                let (name, state, file) = (gateway.name(), gateway.path("state"), gateway.path("policy.yaml"));
                let python = gateway.write(
                    "python",
                    &format!(
                        "#!/bin/sh
                         tc -n {name} class show dev wan0 | grep -q 'rate {CUTS_OFF}' && exit 255
                         QOSCTL_STATE_DIR={} exec nsenter --net=/run/netns/{name} /usr/bin/python3 \"$@\"\n",
                        state.display()
                    ),
                );
                fs::set_permissions(&python, Permissions::from_mode(0o755)).unwrap();
                inventory += &format!(
                    "gw{index} ansible_connection=local ansible_python_interpreter={python} qosctl_destination={} \
                     up={}mbit\n",
                    file.display(),
                    index + 7
                );
            }
            controller.write("inventory.ini", &inventory);
            Self { controller, gateways }
        }

        fn roll_out(&self, policy: &str, options: &str) -> Outcome {
            let file = self.controller.write("new.yaml", policy);
            let mut command = self.controller.command("/usr/bin/ansible-playbook");
            command
                .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/ansible/rollout.yml"))
                .args(["-i", "inventory.ini", "-e", &format!("qosctl_policy={file}")])
                .args(options.split_whitespace())
                .current_dir(self.controller.path(""))
                .envs([("LC_ALL", "C.UTF-8"), ("ANSIBLE_PIPELINING", "1")])
                .env("ANSIBLE_HOME", self.controller.path("ansible"))
                .env("ANSIBLE_REMOTE_TEMP", self.controller.path("remote"));
            Outcome::of(&mut command, "")
        }

        fn installed(&self) -> [Option<String>; 2] {
            self.gateways.each_ref().map(|gateway| fs::read_to_string(gateway.path("policy.yaml")).ok())
        }

        fn classes(&self) -> [String; 2] {
            self.gateways.each_ref().map(|gateway| gateway.tc("class show dev wan0"))
        }
    }

    fn policy(rate: &str) -> String {
        format!("# {{{{ not_a_template }}}}\ninterface: wan0\nuplink: {{rate: {rate}, qdisc: pfifo}}\n")
    }

    /// Each gateway's count in the recap.
    fn changed(report: &str) -> Vec<&str> {
        report.split_whitespace().filter_map(|word| word.strip_prefix("changed=")).collect()
    }

    #[test]
    #[ignore]
    fn the_playbook_reports_just_what_it_changes() {
        let fleet = Fleet::new();
        let preview = fleet.roll_out(&policy("10mbit"), "--check").success();
        assert!(preview.contains("10 Mbit"), "{preview}");
        assert_eq!(changed(&preview), ["2", "2"]);
        assert_eq!((fleet.classes(), fleet.installed()), Default::default());

        assert_eq!(changed(&fleet.roll_out(&policy("10mbit"), "").success()), ["3", "3"]);
        assert!(fleet.classes().iter().all(|classes| classes.contains("rate 10Mbit")));
        assert_eq!(fleet.installed(), [Some(policy("10mbit")), Some(policy("10mbit"))]);
        for gateway in &fleet.gateways {
            assert!(gateway.qosctl("history --format json").json()["seconds_to_confirm"].is_null());
        }

        fleet.gateways[1].tc("qdisc del dev wan0 root");
        assert_eq!(changed(&fleet.roll_out(&policy("10mbit"), "").success()), ["0", "2"]);
        assert!(fleet.classes()[1].contains("rate 10Mbit"));
    }

    #[test]
    #[ignore]
    fn each_site_gets_its_own_rendering_and_the_files_beside_it() {
        let fleet = Fleet::new();
        let site = "interface: wan0\nuplink: {rate: {{ up }}, qdisc: pfifo, subscribers: {file: table.csv}}\n";
        let table =
            "Circuit ID,IPv4,IPv6,Download Min,Upload Min,Download Max,Upload Max\n{{ up }},10.0.0.1,,1,1,3,3\n";
        let files =
            [("site.yaml.j2", site), ("peer.yaml", &policy("5mbit").replace("wan0", "peer0")), ("table.csv", table)];
        let [site, peer, path] = files.map(|(name, text)| fleet.controller.write(name, text));
        let variables = format!(r#"-e {{"qosctl_policy":["{site}","{peer}"],"qosctl_files":["{path}"]}}"#);
        fleet.roll_out("", &variables).success();
        for (gateway, rate) in fleet.gateways.iter().zip([7, 8]) {
            assert!(gateway.tc("class show dev wan0").contains(&format!("rate {rate}Mbit")));
            assert!(gateway.tc("class show dev peer0").contains("rate 5Mbit"));
            assert!(gateway.classes("uplink").contains_key("{{ up }}"));
            gateway.qosctl(&format!("diff {}", gateway.path("site.yaml").display())).expect_code(0);
        }
    }

    #[test]
    #[ignore]
    fn a_gateway_that_is_cut_off_reverts_and_stops_the_rollout() {
        let fleet = Fleet::new();
        let report = fleet.roll_out(&policy(CUTS_OFF), "-e qosctl_confirm_seconds=4").expect_code(2).stdout;
        assert!(report.contains("timed out waiting") && !report.contains("gw1"), "{report}");
        wait_until("the first gateway reverts", || fleet.classes() == ["", ""]);
        assert_eq!(fleet.installed(), [None, None]);
    }
}
