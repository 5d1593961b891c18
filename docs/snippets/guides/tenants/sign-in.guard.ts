import { UnauthorizedException, type CanActivate, type ExecutionContext } from '@nestjs/common';

export interface SignedIn {
  headers: { authorization?: string };
  user: { id: string; tenant: string };
}

// In place of your real sign-in. Both tenants have a user 1.
const USERS = new Map([
  ['Bearer acme-token', { id: '1', tenant: 'acme' }],
  ['Bearer globex-token', { id: '1', tenant: 'globex' }],
]);

export class SignInGuard implements CanActivate {
  canActivate(context: ExecutionContext) {
    const request = context.switchToHttp().getRequest<SignedIn>();
    const user = USERS.get(request.headers.authorization ?? '');
    if (!user) throw new UnauthorizedException();
    request.user = user;
    return true;
  }
}
