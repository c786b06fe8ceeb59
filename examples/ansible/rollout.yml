# Rolls a policy over gateways that have qosctl installed, a batch at a time, and stops at the first
# failure. A gateway that cannot be reached after its change reverts by itself.
#
#   ansible-playbook -i inventory.ini rollout.yml --check    # shows what would change
#   ansible-playbook -i inventory.ini rollout.yml
#
#   qosctl_policy            the policy's path on the controller (required)
#   qosctl_destination       its path on the gateway, for the hooks (/etc/qosctl/policy.yaml)
#   qosctl_confirm_seconds   how long a gateway waits for confirmation (120)
#   qosctl_batches           the batch sizes, given with --extra-vars ([1, "25%"])
- name: Roll out a qosctl policy
  hosts: gateways
  # A gateway that is reached as root may have no sudo.
  become: "{{ ansible_user | default('') != 'root' }}"
  gather_facts: false
  serial: "{{ qosctl_batches | default([1, '25%']) }}"
  any_errors_fatal: true
  vars:
    policy: "{{ lookup('ansible.builtin.file', qosctl_policy, rstrip=false) | string }}"
    confirm_seconds: "{{ qosctl_confirm_seconds | default(120) }}"

  tasks:
    - name: Check the policy
      ansible.builtin.command:
        argv: [qosctl, check, "-"]
        stdin: "{{ policy | string }}"
      check_mode: false
      changed_when: false

    - name: Preview
      when: ansible_check_mode
      block:
        - name: Compare the live system with the policy
          ansible.builtin.command:
            argv: [qosctl, diff, "-"]
            stdin: "{{ policy | string }}"
          register: difference
          check_mode: false
          changed_when: difference.rc == 1
          failed_when: difference.rc not in [0, 1]

        - name: Show the difference
          ansible.builtin.debug:
            var: difference.stdout_lines
          when: difference.rc == 1

    - name: Apply the policy on trial
      ansible.builtin.command:
        argv: [qosctl, apply, --confirm, "{{ confirm_seconds }}s", --format, json, "-"]
        stdin: "{{ policy | string }}"
        stdin_add_newline: false
      when: not ansible_check_mode
      register: applied
      # Every change starts a trial, and nothing else does.
      changed_when: applied.rc == 0 and (applied.stdout | from_json).awaits_confirmation
      # An earlier trial is not this run's to confirm, and its revert would undo this run.
      failed_when: applied.rc != 0 or 'an earlier change awaits' in applied.stderr

    # The open connection could outlive a policy that starves new ones.
    - name: Drop the connection
      ansible.builtin.meta: reset_connection

    - name: Connect again
      ansible.builtin.wait_for_connection:
        timeout: "{{ confirm_seconds | int // 2 }}"
      when: applied is changed

    - name: Confirm the change
      ansible.builtin.command:
        argv: [qosctl, confirm]
      when: applied is changed

    # Last, so that no reboot or reconnect can apply a policy that was never confirmed.
    - name: Install the policy for the hooks
      ansible.builtin.copy:
        src: "{{ qosctl_policy }}"
        dest: "{{ qosctl_destination | default('/etc/qosctl/policy.yaml') }}"
        mode: "0644"
