"""What a terminal does to a process, on each system. On Windows this file is also the program that presses a key."""

import ctypes
import os
import signal
import subprocess
import sys

IS_WINDOWS = sys.platform == "win32"
OWN_TERMINAL = {"creationflags": subprocess.CREATE_NO_WINDOW} if IS_WINDOWS else {"start_new_session": True}
# A process inherits what is to be ignored: Ctrl-C from a CI runner on Windows, and a closed terminal from nohup.
HEEDING_TERMINAL = (
    "import ctypes; ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)"
    if IS_WINDOWS
    else "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)"
)


def press(pid, number):
    """Every process in the foreground gets the signal. Windows' nearest to SIGTERM is Ctrl-Break."""
    if IS_WINDOWS:
        event = signal.CTRL_C_EVENT if number == signal.SIGINT else signal.CTRL_BREAK_EVENT
        subprocess.run([sys.executable, "-P", __file__, str(pid), str(int(event))], **OWN_TERMINAL)
    else:
        os.killpg(pid, number)


def close_own_terminal():
    """Windows runs the process's handlers on a new thread, and ends it when they return or after five seconds."""
    if IS_WINDOWS:
        kernel = ctypes.windll.kernel32
        close_event = ctypes.c_void_p(2)
        thread = kernel.CreateThread(None, 0, ctypes.windll.kernelbase.CtrlRoutine, close_event, 0, None)
        kernel.WaitForSingleObject(thread, 5000)
        os._exit(1)
    os.killpg(0, signal.SIGHUP)


if __name__ == "__main__":
    kernel = ctypes.windll.kernel32
    kernel.FreeConsole()
    if not kernel.AttachConsole(int(sys.argv[1])):
        sys.exit("The process has no console.")
    kernel.GenerateConsoleCtrlEvent(int(sys.argv[2]), 0)
