from stepline.operators.local import processes


def test_a_port_that_is_not_bound_yet_is_not_handed_out_again(monkeypatch):
    (port,) = processes.free_ports(1)
    monkeypatch.setattr(processes, "_PORTS", [port] * 1000)
    assert processes.free_ports(1) == []
