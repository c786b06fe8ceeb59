//! Generations, and the ways back through them.

mod host {
    use crate::change::{AFTER, BEFORE, host_with, with_voice_at};
    use crate::support::Namespace;

    #[test]
    #[ignore]
    fn each_rollback_goes_one_further_back_as_far_as_the_bare_machine() {
        let host = Namespace::with_wan();
        let mut states = Vec::new();
        for policy in [Some(BEFORE), Some(&with_voice_at(500)), None, Some(AFTER)] {
            states.push(host.snapshot());
            policy.map_or_else(|| host.qosctl("clear").expect_code(0), |policy| host.apply(policy));
        }
        while let Some(earlier) = states.pop() {
            host.qosctl("rollback").expect_code(0).expect_to_say(&format!("to generation {}", states.len()));
            host.snapshot().assert_same(&earlier);
        }
        host.qosctl("rollback").expect_code(2).expect_to_say("nothing earlier");
    }

    #[test]
    #[ignore]
    fn rollback_to_a_number_needs_no_policy_file_and_is_a_generation_itself() {
        let host = host_with(BEFORE);
        let first = host.snapshot();
        host.apply(AFTER);
        let second = host.snapshot();
        std::fs::remove_file(host.path("policy.yaml")).unwrap();

        host.qosctl("rollback --to 7").expect_code(2).expect_to_say("no generation 7");
        host.qosctl_under("fail:5", "rollback --to 1").expect_code(3);
        host.snapshot().assert_same(&second);
        for (number, state) in [(1, &first), (2, &second)] {
            host.qosctl(&format!("rollback --to {number}")).expect_code(0);
            host.snapshot().assert_same(state);
        }
        assert_eq!(host.history(), ["1 apply", "2 apply", "3 rollback", "4 rollback"]);
    }

    #[test]
    #[ignore]
    fn twenty_generations_are_kept_and_survive_a_reboot() {
        let host = Namespace::with_wan();
        let bare = host.snapshot();
        for generation in 1..=23 {
            host.apply(&with_voice_at(100 + generation));
        }
        let host = host.rebooted();
        assert_eq!(host.history(), Vec::from_iter((4..=23).map(|number| format!("{number} apply"))));
        assert_eq!(std::fs::read_dir(host.records()).unwrap().count(), 20);

        host.qosctl("rollback --to 3").expect_code(2);
        host.qosctl("rollback --to 4").expect_code(0);
        host.assert_runs(&with_voice_at(104));
        host.qosctl("rollback --to 0").expect_code(0);
        host.snapshot().assert_same(&bare);
    }

    #[test]
    #[ignore]
    fn rolling_back_one_interface_leaves_the_other_alone() {
        let host = host_with(BEFORE);
        host.ip("link add wan1 type veth peer name peer1");
        host.apply(&AFTER.replace("wan0", "wan1"));
        let both = host.snapshot();
        host.apply(AFTER);
        let steps = host.qosctl("rollback --format json").json()["steps"].to_string();
        assert!(steps.contains("wan0") && !steps.contains("wan1"), "{steps}");
        host.snapshot().assert_same(&both);
    }
}
