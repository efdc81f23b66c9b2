"""Asks a control port for the start of its journal, as a newcomer would, and says what came."""

import sys

import zmq

from kps.cluster.tasks import Address
from kps.control import asking, messages
from kps.control.keys import Keys, Trust

with (
    zmq.Context() as context,
    asking.dial(context, Address.parse(sys.argv[1], "The test"), Keys("", Trust.OPEN)) as line,
):
    # The second message always gets an answer, which shows that the port has read the first.
    line.send(messages.encode(messages.Fetch(0, 0)))
    line.send(messages.encode(messages.Ask()))
    answers = [messages.decode(line.recv())]
    while line.poll(1000):
        answers.append(messages.decode(line.recv()))
    print(sorted(type(answer).__name__ for answer in answers))
