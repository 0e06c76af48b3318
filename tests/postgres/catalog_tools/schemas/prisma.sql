-- A product for forms, signatures and link analytics, in the style of Prisma's migrations, with the tables of Auth.js.
-- The customer is a "Workspace". "Account" is a user's OAuth account.
create type "Role" as enum ('OWNER', 'MEMBER');
create type "Status" as enum ('DRAFT', 'ACTIVE');
create type "ResourceType" as enum ('FORM', 'DOCUMENT', 'LINK');
create table _prisma_migrations (id varchar(36) primary key, checksum varchar(64) not null, migration_name text not null);
create table "User" (id text primary key, name text, email text unique, "emailVerified" timestamp(3), image text,
    "passwordHash" text, "twoFactorSecret" text, "twoFactorEnabled" boolean not null, "backupCodes" text, locale text,
    "identityProvider" text, "defaultWorkspaceId" text, "banReason" text, "createdAt" timestamp(3) not null);
create table "Account" (id text primary key, "userId" text not null references "User", type text not null,
    provider text not null, "providerAccountId" text not null, refresh_token text, access_token text, id_token text);
create table "Session" (id text primary key, "sessionToken" text not null unique, "userId" text not null references "User",
    expires timestamp(3) not null);
create table "VerificationToken" (identifier text not null, token text not null unique, expires timestamp(3) not null);
create table "Passkey" (id text primary key, "userId" text not null references "User", "credentialPublicKey" bytea not null);
create table "UserPreference" (id text primary key, "userId" text not null unique references "User", theme text);
create table "RateLimit" (key text primary key, count int not null, "resetAt" timestamp(3) not null);
create table "StripeEvent" (id text primary key, type text not null, payload jsonb not null);
create table "Feedback" (id text primary key, message text not null, page text, "createdAt" timestamp(3) not null);
create table "Currency" (code text primary key, name text not null, decimals int not null);
create table "Plan" (id text primary key, name text not null, "monthlyPrice" int not null, "linkLimit" int);
create table "Branding" (id text primary key, "logoUrl" text, "brandColor" text, "customCss" text);
create table "Workspace" (id text primary key, name text not null, slug text not null unique, logo text,
    "planId" text not null references "Plan", "brandingId" text unique references "Branding", "inviteCode" text unique,
    "stripeCustomerId" text, "billingCycleStart" int, "aiTokensUsed" int, "createdAt" timestamp(3) not null);
create table "Membership" ("workspaceId" text not null references "Workspace", "userId" text not null references "User",
    role "Role" not null, accepted boolean not null, primary key ("userId", "workspaceId"));
create table "Invite" (id text primary key, email text not null, "workspaceId" text not null references "Workspace",
    "creatorId" text not null references "User", role "Role" not null, "expiresAt" timestamp(3) not null);
create table "ApiKey" (id text primary key, label text, "hashedKey" text not null unique, "partialKey" text not null,
    scopes text[], "workspaceId" text not null references "Workspace", "userId" text not null references "User");
create table "SamlConnection" (id text primary key, "workspaceId" text not null unique references "Workspace",
    "entityId" text, "ssoUrl" text, "emailDomain" text, "spPrivateKey" text, "displayName" text);
create table "Subscription" (id text primary key, "workspaceId" text not null unique references "Workspace",
    "priceId" text not null, status "Status" not null, "customerPortalUrl" text, "periodEnd" timestamp(3));
create table "Invoice" (id text primary key, "subscriptionId" text not null references "Subscription", number text,
    "currencyCode" text not null references "Currency", total decimal(65, 30) not null, "hostedInvoiceUrl" text);
create table "Project" (id text primary key, name text not null, "workspaceId" text not null references "Workspace",
    styling jsonb);
create table "Environment" (id text primary key, type text not null, "projectId" text not null references "Project");
create table "EnvironmentVariable" (id text primary key, "environmentId" text not null references "Environment",
    key text not null, value text not null);
create table "Integration" (id text primary key, type text not null, "environmentId" text not null references "Environment",
    config jsonb not null);
create table "Webhook" (id text primary key, name text, url text not null, secret text, triggers text[],
    "workspaceId" text references "Workspace", "projectId" text references "Project");
create table "WebhookCall" (id text primary key, "webhookId" text not null references "Webhook", event text not null,
    "responseCode" int not null, "requestBody" jsonb not null, "idempotencyKey" text);
create table "Folder" (id text primary key, name text not null, "workspaceId" text not null references "Workspace",
    "parentId" text references "Folder");
create table "Template" (id text primary key, title text not null, "workspaceId" text not null references "Workspace",
    "isPublic" boolean not null, "publicDescription" text);
create table "Form" (id text primary key, name text not null, "environmentId" text not null references "Environment",
    "createdBy" text references "User", "templateId" text references "Template", status "Status" not null, pin text,
    "redirectUrl" text, "resultShareKey" text unique);
create table "TemplateUse" (id text primary key, "templateId" text not null references "Template",
    "projectId" text not null references "Project", "createdAt" timestamp(3) not null);
create table "Question" (id text primary key, "formId" text not null references "Form", key text not null, label text,
    placeholder text, options text[], required boolean not null);
create table "Contact" (id text primary key, "environmentId" text not null references "Environment", "userId" text,
    email text);
create table "ContactAttributeKey" (id text primary key, key text not null, name text, description text,
    "environmentId" text not null references "Environment");
create table "ContactAttribute" (id text primary key, "attributeKeyId" text not null references "ContactAttributeKey",
    "contactId" text not null references "Contact", value text not null);
create table "Response" (id text primary key, "formId" text not null references "Form", "contactId" text references "Contact",
    finished boolean not null, language text, "ipAddress" text, "userAgent" text);
create table "Answer" (id text primary key, "responseId" text not null references "Response",
    "questionId" text not null references "Question", text text);
create table "ResponseNote" (id text primary key, "responseId" text not null references "Response",
    "userId" text not null references "User", text text not null);
create table "Tag" (id text primary key, name text not null, color text, "workspaceId" text not null references "Workspace");
create table "_ResponseToTag" ("A" text not null references "Response", "B" text not null references "Tag", unique ("A", "B"));
create table "_ProjectToUser" ("A" text not null references "Project", "B" text not null references "User", unique ("A", "B"));
create table "DocumentData" (id text primary key, type text not null, data text not null);
create table "DocumentMeta" (id text primary key, subject text, message text, password text, timezone text,
    "folderId" text references "Folder");
create table "Document" (id text primary key, title text not null, "userId" text not null references "User",
    "workspaceId" text not null references "Workspace", "documentDataId" text not null unique references "DocumentData",
    "documentMetaId" text not null unique references "DocumentMeta", "externalId" text, "qrToken" text, sha256 text);
create table "Recipient" (id text primary key, "documentId" text references "Document", "templateId" text references "Template",
    email text not null, name text, token text not null, "signingOrder" int, "rejectionReason" text);
create table "Field" (id text primary key, "recipientId" text not null references "Recipient", page int not null,
    "customText" text);
create table "Signature" (id text primary key, "fieldId" text not null unique references "Field",
    "signatureImageAsBase64" text, "typedSignature" text);
create table "Domain" (id text primary key, slug text not null unique, verified boolean not null, "notFoundUrl" text,
    "workspaceId" text references "Workspace");
create table "Link" (id text primary key, domain text not null references "Domain" (slug), key text not null, url text not null,
    title text, password text, utm_source text, "workspaceId" text not null references "Workspace", clicks int not null);
create table "Dashboard" (id text primary key, name text, "workspaceId" text references "Workspace",
    "userId" text references "User", "shareId" text unique);
create table "Widget" (id text primary key, "dashboardId" text not null references "Dashboard", title text, "metricKey" text);
create table "Comment" (id text primary key, "resourceType" "ResourceType" not null, "resourceId" text not null,
    "authorId" text not null references "User", body text not null);
create table "Reaction" (id text primary key, "commentId" text not null references "Comment",
    "userId" text not null references "User", emoji text not null);
create table "AuditLog" (id text primary key, "workspaceId" text not null, "actorId" text, "actorType" text, action text not null,
    "targetType" text, "targetId" text, changes jsonb, "createdAt" timestamp(3) not null);
create table "Notification" (id text primary key, "membershipUserId" text not null, "workspaceId" text not null, title text,
    foreign key ("membershipUserId", "workspaceId") references "Membership" ("userId", "workspaceId"));
create table "EmailLog" (id text primary key, "to" text not null, subject text, "providerMessageId" text);
create table "Website" (id text primary key, name text not null, domain text, "workspaceId" text not null references "Workspace");
create table "VisitorSession" (id text primary key, "websiteId" text not null references "Website", browser text, os text,
    device text, screen text, language text, country text, city text, "createdAt" timestamp(3) not null);
create table "WebsiteEvent" ("eventId" text primary key, "sessionId" text not null references "VisitorSession",
    "eventType" int not null, "eventName" text, "urlPath" text not null, "referrerDomain" text, "pageTitle" text,
    "createdAt" timestamp(3) not null);
create table "EventData" (id text primary key, "websiteEventId" text not null references "WebsiteEvent",
    "dataKey" text not null, "stringValue" text, "numberValue" decimal(19, 4));
