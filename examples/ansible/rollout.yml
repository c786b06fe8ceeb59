# Rolls policies over gateways that have qosctl installed, a batch at a time, and stops at the first
# failure. A gateway that cannot be reached after its change reverts by itself.
#
#   ansible-playbook -i inventory.ini rollout.yml --check    # shows what would change
#   ansible-playbook -i inventory.ini rollout.yml
#
# A file named *.j2 is rendered with each gateway's variables, and loses that suffix.
#
#   qosctl_policy            the policy's path on the controller, or a list of them (required)
#   qosctl_files             the tables and sets that the policies name ([])
#   qosctl_destination       a single policy's path on the gateway; all else goes beside it (/etc/qosctl/policy.yaml)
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
    confirm_seconds: "{{ qosctl_confirm_seconds | default(120) }}"
    destination: "{{ qosctl_destination | default('/etc/qosctl/policy.yaml') }}"
    # A policy comes after the files that it names.
    sources: "{{ [qosctl_files | default([]), qosctl_policy] | flatten }}"
    own_names: "{{ sources | map('basename') | map('regex_replace', '[.]j2$', '') | list }}"
    names: "{{ own_names[:-1] + [destination | basename] if qosctl_policy is string else own_names }}"
    policies: "{{ names[[qosctl_files | default([])] | flatten | length:] }}"
    files: "{{ dict(names | zip(sources)) }}"

  tasks:
    - name: Refuse two files of one name
      ansible.builtin.assert:
        that: names | unique | length == names | length
        fail_msg: "Two of {{ sources }} would have one name on the gateway; rename one."
        quiet: true

    - name: Make a directory to try the files in
      ansible.builtin.tempfile:
        state: directory
        suffix: .qosctl
      register: staging
      check_mode: false
      changed_when: false

    - name: Try the files, and install them
      block:
        - name: Copy the plain files
          ansible.builtin.copy:
            src: "{{ item.value }}"
            dest: "{{ staging.path }}/{{ item.key }}"
            mode: "0644"
          loop: "{{ files | dict2items | rejectattr('value', 'search', '[.]j2$') | list }}"
          check_mode: false
          changed_when: false

        - name: Render the templates
          ansible.builtin.template:
            src: "{{ item.value }}"
            dest: "{{ staging.path }}/{{ item.key }}"
            mode: "0644"
          loop: "{{ files | dict2items | selectattr('value', 'search', '[.]j2$') | list }}"
          check_mode: false
          changed_when: false

        - name: Check the policies
          ansible.builtin.command:
            argv: "{{ ['qosctl', 'check', '--'] + policies }}"
            chdir: "{{ staging.path }}"
          check_mode: false
          changed_when: false

        - name: Compare the live system with each policy
          ansible.builtin.command:
            argv: [qosctl, diff, --, "{{ item }}"]
            chdir: "{{ staging.path }}"
          loop: "{{ policies }}"
          when: ansible_check_mode
          register: difference
          check_mode: false
          changed_when: difference.rc == 1
          failed_when: difference.rc not in [0, 1]

        - name: Show the differences
          ansible.builtin.debug:
            msg: "{{ difference.results | select('changed') | map(attribute='stdout_lines') | flatten }}"
          when: difference is changed

        - name: Apply the policies on trial
          ansible.builtin.command:
            argv: "{{ ['qosctl', 'apply', '--confirm', confirm_seconds ~ 's', '--format', 'json', '--'] + policies }}"
            chdir: "{{ staging.path }}"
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
        - name: Install the files for the hooks
          ansible.builtin.copy:
            src: "{{ staging.path }}/{{ item }}"
            remote_src: true
            dest: "{{ destination | dirname }}/{{ item }}"
            mode: "0644"
          loop: "{{ names }}"

      always:
        - name: Remove that directory
          ansible.builtin.file:
            path: "{{ staging.path }}"
            state: absent
          check_mode: false
          changed_when: false
