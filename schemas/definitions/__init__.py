"""What an app, its agents and its tools declare, and how that is loaded."""

from .agent import Agent
from .app import App, ToolExecution
from .contract import Contract, ContractField
from .loading import load_app
from .model import Model
from .parts import DAY
from .records import RecordList, Records
from .tool import Tool
